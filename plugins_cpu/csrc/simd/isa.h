// Instruction sets, and how a family of kernels is picked by one.
#pragma once

#include <cstdint>

namespace ortcore::cpu {

// `Emulated512` has AVX-512's lanes and tiles in portable code. Only the native tests build it.
enum class Isa { Baseline, Neon, Avx2, Avx512, Emulated512 };

// As ORTCORE_CPU_ISA spells it: "baseline", "neon", "avx2" or "avx512".
const char* name_of(Isa isa);

// Whether this build has the set and this machine can run it.
bool is_available(Isa isa);

// The set that ORTCORE_CPU_ISA names, else the best available; fixed by the first call to succeed.
// Throws ErrorKind::InvalidArgument if the variable names an unknown or unavailable set.
Isa active_isa();

// One core's data caches, in bytes.
struct CacheSizes {
  int64_t level1;
  int64_t level2;
};
CacheSizes cache_sizes();

}  // namespace ortcore::cpu

#if defined(__x86_64__)
#define ORTCORE_NATIVE_SETS(X, ...) X(Avx2, avx2, __VA_ARGS__) X(Avx512, avx512, __VA_ARGS__)
#elif defined(__aarch64__)
#define ORTCORE_NATIVE_SETS(X, ...) X(Neon, neon, __VA_ARGS__)
#else
#define ORTCORE_NATIVE_SETS(X, ...)
#endif

#ifdef ORTCORE_WITH_EMULATED512
#define ORTCORE_VECTOR_SETS(X, ...) \
  ORTCORE_NATIVE_SETS(X, __VA_ARGS__) X(Emulated512, emulated512, __VA_ARGS__)
#else
#define ORTCORE_VECTOR_SETS ORTCORE_NATIVE_SETS
#endif

#define ORTCORE_DECLARE_TABLE(Set, space, Table, name) \
  namespace space {                                    \
  extern const Table name;                             \
  }
#define ORTCORE_PICK_TABLE(Set, space, name) \
  if (isa == Isa::Set) return space::name;

// Declares a family of kernels: `Table` is a struct of function pointers, and `name()` returns the
// one for the active set. The family's file in kernels/ is compiled once per set, and defines
// `constinit const Table name` in the namespace `ortcore::cpu::ORTCORE_ISA`.
#define ORTCORE_KERNEL_FAMILY(Table, name)                            \
  ORTCORE_DECLARE_TABLE(Baseline, baseline, Table, name)              \
  ORTCORE_VECTOR_SETS(ORTCORE_DECLARE_TABLE, Table, name)             \
  inline const Table& name([[maybe_unused]] Isa isa = active_isa()) { \
    ORTCORE_VECTOR_SETS(ORTCORE_PICK_TABLE, name)                     \
    return baseline::name;                                            \
  }

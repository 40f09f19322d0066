#include "simd/isa.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <string>

#include "ortcore/error.h"

namespace ortcore::cpu {
namespace {

constexpr Isa kBestFirst[] = {Isa::Avx512, Isa::Avx2, Isa::Neon, Isa::Baseline, Isa::Emulated512};

Isa choose_isa() {
  const char* variable = std::getenv("ORTCORE_CPU_ISA");
  const std::string wanted = variable ? variable : "";
  std::string choices;
  bool known = false;
  for (Isa isa : kBestFirst) {
    known |= wanted == name_of(isa);
    if (!is_available(isa)) continue;
    if (wanted.empty() || wanted == name_of(isa)) return isa;
    choices += choices.empty() ? "" : ", ";
    choices += name_of(isa);
  }
  throw Error(ErrorKind::InvalidArgument,
              "ORTCORE_CPU_ISA is '" + wanted + "', which " +
                  (known ? "this machine cannot run" : "is not an instruction set") +
                  ". Unset it, or use one of: " + choices + ".");
}

// Where the system does not say, assume the smallest caches in common use.
CacheSizes read_cache_sizes() {
  CacheSizes sizes = {32 << 10, 512 << 10};
#ifdef _SC_LEVEL1_DCACHE_SIZE
  if (const long size = sysconf(_SC_LEVEL1_DCACHE_SIZE); size >= 16 << 10) sizes.level1 = size;
  if (const long size = sysconf(_SC_LEVEL2_CACHE_SIZE); size >= 128 << 10) sizes.level2 = size;
#endif
  return sizes;
}

const CacheSizes kCacheSizes = read_cache_sizes();

}  // namespace

const char* name_of(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "neon", "avx2", "avx512", "emulated512"};
  return kNames[static_cast<int>(isa)];
}

bool is_available(Isa isa) {
  switch (isa) {
#if defined(__x86_64__)
    // These also check that the operating system saves the wide registers.
    case Isa::Avx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             __builtin_cpu_supports("f16c");
    case Isa::Avx512:
      return is_available(Isa::Avx2) && __builtin_cpu_supports("avx512f") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
#elif defined(__aarch64__)
    case Isa::Neon:
#endif
#ifdef ORTCORE_WITH_EMULATED512
    case Isa::Emulated512:
#endif
    case Isa::Baseline:
      return true;
    default:
      return false;
  }
}

// Not a guarded static, whose lock a fork could leave held.
Isa active_isa() {
  static constinit std::atomic<int> chosen = -1;
  if (chosen.load(std::memory_order_relaxed) < 0) chosen = static_cast<int>(choose_isa());
  return static_cast<Isa>(chosen.load(std::memory_order_relaxed));
}

CacheSizes cache_sizes() { return kCacheSizes; }

}  // namespace ortcore::cpu

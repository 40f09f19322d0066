// A thread's floating-point control mode: its rounding, and whether subnormals count as zero.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ortcore::cpu {

using FloatMode = uint64_t;

#if defined(__x86_64__)
inline constexpr FloatMode kSubnormalsAsZero = 0x8040;  // MXCSR's FTZ and DAZ.
// The low six bits are sticky exception flags, not settings.
inline FloatMode float_mode() { return _mm_getcsr() & ~0x3fu; }
inline void set_float_mode(FloatMode mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
inline constexpr FloatMode kSubnormalsAsZero = 1 << 24;  // FPCR's FZ.
inline FloatMode float_mode() {
  FloatMode mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(FloatMode mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
inline constexpr FloatMode kSubnormalsAsZero = 0;
inline FloatMode float_mode() { return 0; }
inline void set_float_mode(FloatMode) {}
#endif

}  // namespace ortcore::cpu

// Converts vectors between float32 and float16.
#pragma once

#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

ORTCORE_INLINE Floats widen(Halves halves) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(ORTCORE_ISA_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(halves)));
#else
  const Bits bits = __builtin_convertvector(halves, Bits), magnitude = bits & 0x7fffu;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Integers(magnitude), Floats) * 0x1p-24f);
  const Bits wide = magnitude < 0x400u    ? subnormal
                    : magnitude < 0x7c00u ? normal
                                          : normal + (112u << 23);
  return Floats(wide | (bits & 0x8000u) << 16);
#endif
}

// Rounds to nearest even.
ORTCORE_INLINE Halves narrow(Floats x) {
#if defined(ORTCORE_ISA_AVX512)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(ORTCORE_ISA_AVX2)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(ORTCORE_ISA_NEON)
  return Halves(vreinterpret_u16_f16(vcvt_f16_f32(x)));
#else
  const Bits magnitude = Bits(absolute(x));
  // Once 0.5 is added, a float's last bit is worth 2^-24, as a subnormal float16's is.
  const Bits subnormal = Bits(absolute(x) + 0.5f) - 0x3f000000u;
  const Bits normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const Bits beyond = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits bits = magnitude < (113u << 23)   ? subnormal
                    : magnitude < (143u << 23) ? normal
                                               : beyond;
  return __builtin_convertvector(bits | (Bits(x) >> 16 & 0x8000u), Halves);
#endif
}

}  // namespace ortcore::cpu::ORTCORE_ISA

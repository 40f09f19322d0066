// Converts floats to the integers of a quantised tensor.
#pragma once

#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {

// Rounds half to even, adds the zero point, and saturates. NaN gives `low`. For 16 bits at most.
ORTCORE_INLINE Integers to_quantized(Floats steps, int32_t zero, int32_t low, int32_t high) {
  // Floats of this magnitude are integers, and consecutive ones differ by one in their bits.
  const Floats shifter = splat(0x1.8p23f);
  const Floats bounded =
      at_most(at_least(splat(float(low - zero)), steps), splat(float(high - zero)));
  return Integers(bounded + shifter) - (Integers(shifter) - zero);
}

// Writes the low byte of each of the first `count` lanes.
ORTCORE_INLINE void store_bytes(uint8_t* y, Integers quantized, int64_t count) {
#if defined(ORTCORE_ISA_AVX512)
  _mm512_mask_cvtepi32_storeu_epi8(y, static_cast<__mmask16>((1u << count) - 1),
                                   __m512i(quantized));
#else
  if (count < kLanes) {
    for (int lane = 0; lane < kLanes && lane < count; ++lane) y[lane] = uint8_t(quantized[lane]);
    return;
  }
#if defined(ORTCORE_ISA_AVX2)
  const __m256i halves = _mm256_shuffle_epi8(__m256i(quantized), _mm256_set1_epi32(0x0c080400));
  const __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(quantized, Bytes);
#endif
  __builtin_memcpy(y, &bytes, kLanes);
#endif
}

}  // namespace ortcore::cpu::ORTCORE_ISA

// Converts between floats and the integers of a quantised tensor.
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

// Rounds half to even, for magnitudes below 2^22.
ORTCORE_INLINE Floats round_to_even(Floats x) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(ORTCORE_ISA_NEON)
  return vrndnq_f32(x);
#else
  return x + 0x1.8p23f - 0x1.8p23f;
#endif
}

// Reads one byte for each lane.
template <bool Signed>
ORTCORE_INLINE Integers load_quantized(const uint8_t* x) {
#if defined(ORTCORE_ISA_AVX512)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x));
  return Integers(Signed ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                         : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(ORTCORE_ISA_AVX2)
  const __m128i bytes = _mm_loadu_si64(x);
  return Integers(Signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(ORTCORE_ISA_NEON)
  uint32_t four;
  __builtin_memcpy(&four, x, sizeof four);
  const uint8x8_t bytes = vcreate_u8(four);
  return Signed ? Integers(vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(bytes)))))
                : Integers(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
#else
  Integers quantized = {};
  for (int lane = 0; lane < kLanes; ++lane) quantized[lane] = Signed ? int8_t(x[lane]) : x[lane];
  return quantized;
#endif
}

// The same, but reads nothing past `count` bytes, which may be any number.
template <bool Signed>
ORTCORE_INLINE Integers load_first_quantized(const uint8_t* x, int64_t count) {
#if defined(ORTCORE_ISA_AVX512)
  const __mmask16 mask = __mmask16((1u << larger(0, smaller(count, kLanes))) - 1);
  uint8_t masked[kLanes];
  _mm_storeu_si128(reinterpret_cast<__m128i*>(masked), _mm_maskz_loadu_epi8(mask, x));
  return load_quantized<Signed>(masked);
#else
  if (count >= kLanes) [[likely]]
    return load_quantized<Signed>(x);
  uint8_t copy[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) copy[i] = x[i];
  return load_quantized<Signed>(copy);
#endif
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

// The shuffle that transposes a vector's lanes, when they are seen as a matrix with `Rows` rows.
template <int Rows>
ORTCORE_INLINE Integers transposed_lanes() {
  Integers order = {};
  ORTCORE_UNROLL
  for (int i = 0; i < kLanes; ++i) order[i] = i % Rows * (kLanes / Rows) + i / Rows;
  return order;
}

// The bytes that `store_quantized` writes at once: one whole vector.
inline constexpr int kByteLanes = 4 * kLanes;

// Quantises four vectors as `to_quantized` does, and writes the first `count` of their bytes.
ORTCORE_INLINE void store_quantized(uint8_t* y, const Floats (&steps)[4], int32_t zero,
                                    bool is_signed, int64_t count) {
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  // The conversion gives the lowest integer for NaN and for overflow, and the packing saturates.
  // Packing works within 128 bits, so a last permutation restores the order.
  const Floats bound = splat(512);
  const int16_t offset = int16_t(is_signed ? zero + 128 : zero);
  const uint32_t flip = is_signed ? 0x80808080u : 0;
  const Integers order = transposed_lanes<kLanes / 4>();
#endif
#if defined(ORTCORE_ISA_AVX512)
  const auto pair = [&](int v) __attribute__((always_inline)) {
    const __m512i first = _mm512_maskz_cvtps_epi32(0xffff, at_most(steps[v], bound));
    const __m512i second = _mm512_maskz_cvtps_epi32(0xffff, at_most(steps[v + 1], bound));
    return _mm512_adds_epi16(_mm512_packs_epi32(first, second), _mm512_set1_epi16(offset));
  };
  const __m512i packed = _mm512_packus_epi16(pair(0), pair(2));
  const __m512i bytes =
      __m512i(Bits(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(order), packed)) ^ flip);
  if (count >= kByteLanes) return _mm512_storeu_si512(y, bytes);
  if (count == kByteLanes / 2) {
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(y),
                               _mm512_maskz_extracti64x4_epi64(0xf, bytes, 0));
  }
  _mm512_mask_storeu_epi8(y, (uint64_t{1} << count) - 1, bytes);
#elif defined(ORTCORE_ISA_AVX2)
  const auto pair = [&](int v) __attribute__((always_inline)) {
    const __m256i first = _mm256_cvtps_epi32(at_most(steps[v], bound));
    const __m256i second = _mm256_cvtps_epi32(at_most(steps[v + 1], bound));
    return _mm256_adds_epi16(_mm256_packs_epi32(first, second), _mm256_set1_epi16(offset));
  };
  const __m256i packed = _mm256_packus_epi16(pair(0), pair(2));
  const Bits bytes = Bits(_mm256_permutevar8x32_epi32(packed, __m256i(order))) ^ flip;
  if (count >= kByteLanes)
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(y), __m256i(bytes));
  if (count == kByteLanes / 2) {
    return _mm_storeu_si128(reinterpret_cast<__m128i*>(y), _mm256_castsi256_si128(__m256i(bytes)));
  }
  const Bits copy[] = {bytes};
  const auto* from = reinterpret_cast<const uint8_t*>(copy);
  for (; count >= 8; count -= 8, y += 8, from += 8) __builtin_memcpy(y, from, 8);
  if (count) __builtin_memcpy(y, from, count);
#else
  const int32_t low = is_signed ? -128 : 0;
  for (int v = 0; v < 4 && v * kLanes < count; ++v) {
    store_bytes(y + v * kLanes, to_quantized(steps[v], zero, low, low + 255),
                smaller(kLanes, count - v * kLanes));
  }
#endif
}

}  // namespace ortcore::cpu::ORTCORE_ISA

#include "kernels/quantization.h"

#include "simd/rounding.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

Range widen_range(Range range, const float* x, int64_t count) {
  Floats low = splat(range.low), high = splat(range.high), other_low = low, other_high = high;
  Integers is_nan = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Floats first = load(x + i), second = load(x + i + kLanes);
    low = at_most(low, first), other_low = at_most(other_low, second);
    high = at_least(high, first), other_high = at_least(other_high, second);
    is_nan |= (first != first) | (second != second);
  }
  bool has_nan = range.has_nan;
  for (int lane = 0; lane < kLanes; ++lane) has_nan |= is_nan[lane] != 0;
  range = {-max_of_lanes(-at_most(low, other_low)), max_of_lanes(at_least(high, other_high))};
  for (; i < count; ++i) {
    if (x[i] < range.low) range.low = x[i];
    if (x[i] > range.high) range.high = x[i];
    has_nan |= x[i] != x[i];
  }
  range.has_nan = has_nan;
  return range;
}

// This divides, because multiplying by the reciprocal would round some ties the other way.
void quantize(const float* x, float scale, int32_t zero, bool is_signed, uint8_t* y,
              int64_t count) {
  const int32_t low = is_signed ? -128 : 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store_bytes(y + i, to_quantized(load(x + i) / scale, zero, low, low + 255), kLanes);
  }
  if (const int64_t rest = count - i) {
    store_bytes(y + i, to_quantized(load_first(x + i, rest) / scale, zero, low, low + 255), rest);
  }
}

void dequantize(const uint8_t* __restrict x, bool is_signed, float scale, int32_t zero,
                float* __restrict y, int64_t count) {
  const uint8_t flip = is_signed ? 128 : 0;
  for (int64_t i = 0; i < count; ++i) y[i] = float(uint8_t(x[i] ^ flip) - (zero + flip)) * scale;
}

template <bool Signed>
ORTCORE_INLINE Integers load_quantized(const uint8_t* x) {
#if defined(ORTCORE_ISA_AVX512)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x));
  return Integers(Signed ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                         : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(ORTCORE_ISA_AVX2)
  const __m128i bytes = _mm_loadu_si64(x);
  return Integers(Signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  Integers quantized = {};
  for (int lane = 0; lane < kLanes; ++lane) quantized[lane] = Signed ? int8_t(x[lane]) : x[lane];
  return quantized;
#endif
}

template <bool Signed>
void combine_as(const QuantizedArithmetic how, const uint8_t* a, bool a_advances, const uint8_t* b,
                bool b_advances, uint8_t* y, int64_t count) {
  constexpr int32_t kLow = Signed ? -128 : 0;
  const auto real = [&](const uint8_t* x, int n) {
    return __builtin_convertvector(load_quantized<Signed>(x) - how.zeros[n], Floats) *
           how.scales[n];
  };
  const auto result = [&](const uint8_t* left, const uint8_t* right) {
    const Floats p = real(left, 0), q = real(right, 1);
    return to_quantized((how.multiplies ? p * q : p + q) / how.scales[2], how.zeros[2], kLow,
                        kLow + 255);
  };
  // These buffers hold a broadcast operand, or else the tail of a contiguous one.
  uint8_t spare_a[kLanes], spare_b[kLanes];
  __builtin_memset(spare_a, *a, kLanes);
  __builtin_memset(spare_b, *b, kLanes);
  if (!a_advances) a = spare_a;
  if (!b_advances) b = spare_b;
  const int64_t a_step = a_advances * kLanes, b_step = b_advances * kLanes;
#if defined(ORTCORE_ISA_AVX2)
  // Four vectors at a time hide the division's latency, and are narrowed together.
  for (; count >= 4 * kLanes; count -= 4 * kLanes, y += 4 * kLanes) {
    __m256i quantized[4];
    ORTCORE_UNROLL
    for (int v = 0; v < 4; ++v, a += a_step, b += b_step) quantized[v] = __m256i(result(a, b));
    const __m256i first = _mm256_packs_epi32(quantized[0], quantized[1]);
    const __m256i second = _mm256_packs_epi32(quantized[2], quantized[3]);
    const __m256i bytes =
        Signed ? _mm256_packs_epi16(first, second) : _mm256_packus_epi16(first, second);
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(y),
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
#endif
  for (; count >= kLanes; count -= kLanes, a += a_step, b += b_step, y += kLanes) {
    store_bytes(y, result(a, b), kLanes);
  }
  for (int64_t i = 0; i < count; ++i) spare_a[i] = a[i], spare_b[i] = b[i];
  if (count) store_bytes(y, result(spare_a, spare_b), count);
}

void combine(const QuantizedArithmetic& how, const uint8_t* a, bool a_advances, const uint8_t* b,
             bool b_advances, uint8_t* y, int64_t count) {
  if (count == 0) return;
  (how.is_signed ? combine_as<true> : combine_as<false>)(how, a, a_advances, b, b_advances, y,
                                                         count);
}

void look_up(const uint8_t* table, const uint8_t* x, uint8_t* y, int64_t count) {
  int64_t i = 0;
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  // A shuffle selects among 16 bytes, and gives 0 for an index of 128 or more. A saturating add of
  // 112 makes such an index of every value that belongs to another sixteenth of the table.
  for (; i + 32 <= count; i += 32) {
    __m256i quantized = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(x + i)), found = {};
    ORTCORE_UNROLL
    for (int part = 0; part < 16; ++part) {
      const __m128i some = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table) + part);
      found |= _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(some),
                                   _mm256_adds_epu8(quantized, _mm256_set1_epi8(112)));
      quantized = _mm256_sub_epi8(quantized, _mm256_set1_epi8(16));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(y + i), found);
  }
#endif
  for (; i < count; ++i) y[i] = table[x[i]];
}

void keep_larger(const uint8_t* __restrict x, bool is_signed, uint8_t* __restrict y,
                 int64_t count) {
  const uint8_t flip = is_signed ? 128 : 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t a = x[i] ^ flip, b = y[i] ^ flip;
    y[i] = (a > b ? a : b) ^ flip;
  }
}

}  // namespace

constinit const QuantizationKernels quantization_kernels = {widen_range, quantize, dequantize,
                                                            combine,     look_up,  keep_larger};

}  // namespace ortcore::cpu::ORTCORE_ISA

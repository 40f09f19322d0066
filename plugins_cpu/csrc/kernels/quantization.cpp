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
  for (; i + kByteLanes <= count; i += kByteLanes) {
    Floats steps[4];
    ORTCORE_UNROLL
    for (int v = 0; v < 4; ++v) steps[v] = load(x + i + v * kLanes) / scale;
    store_quantized(y + i, steps, zero, is_signed, kByteLanes);
  }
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

template <bool Signed, bool Multiplies>
void combine_as(const QuantizedArithmetic how, const uint8_t* a, bool a_advances, const uint8_t* b,
                bool b_advances, uint8_t* y, int64_t count) {
  const auto real = [&](const uint8_t* x, int n) __attribute__((always_inline)) {
    return __builtin_convertvector(load_quantized<Signed>(x) - how.zeros[n], Floats) *
           how.scales[n];
  };
  const auto write = [&](const uint8_t* left, const uint8_t* right,
                         int64_t length) __attribute__((always_inline)) {
    Floats steps[4];
    ORTCORE_UNROLL
    for (int v = 0; v < 4; ++v) {
      const Floats p = real(left + v * kLanes, 0), q = real(right + v * kLanes, 1);
      steps[v] = (Multiplies ? p * q : p + q) / how.scales[2];
    }
    store_quantized(y, steps, how.zeros[2], Signed, length);
  };
  // These buffers hold a broadcast operand, or else the tail of a contiguous one.
  uint8_t spare_a[kByteLanes], spare_b[kByteLanes];
  __builtin_memset(spare_a, *a, kByteLanes);
  __builtin_memset(spare_b, *b, kByteLanes);
  if (!a_advances) a = spare_a;
  if (!b_advances) b = spare_b;
  const int64_t a_step = a_advances * kByteLanes, b_step = b_advances * kByteLanes;
  for (; count >= kByteLanes; count -= kByteLanes, a += a_step, b += b_step, y += kByteLanes) {
    write(a, b, kByteLanes);
  }
  if (count == 0) return;
  if (a_advances) __builtin_memcpy(spare_a, a, count);
  if (b_advances) __builtin_memcpy(spare_b, b, count);
  write(spare_a, spare_b, count);
}

void combine(const QuantizedArithmetic& how, const uint8_t* a, bool a_advances, const uint8_t* b,
             bool b_advances, uint8_t* y, int64_t count) {
  if (count == 0) return;
  const auto add = how.is_signed ? combine_as<true, false> : combine_as<false, false>;
  const auto multiply = how.is_signed ? combine_as<true, true> : combine_as<false, true>;
  (how.multiplies ? multiply : add)(how, a, a_advances, b, b_advances, y, count);
}

void look_up(const uint8_t* table, const uint8_t* x, uint8_t* y, int64_t count) {
  int64_t i = 0;
#if defined(ORTCORE_ISA_AVX512)
  // Two bytes of the table are one 16-bit entry. A permutation selects among 64 entries, so two
  // find the pair that holds each value, and its lowest bit then picks the byte.
  __m512i parts[4];
  for (int part = 0; part < 4; ++part) parts[part] = _mm512_loadu_si512(table + 64 * part);
  for (; i + 32 <= count; i += 32) {
    const __m512i values =
        _mm512_cvtepu8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(x + i)));
    const __m512i entries = _mm512_srli_epi16(values, 1);
    const auto has_bit = [&](int16_t bit) {
      return _mm512_test_epi16_mask(values, _mm512_set1_epi16(bit));
    };
    const __m512i pairs =
        _mm512_mask_mov_epi16(_mm512_permutex2var_epi16(parts[0], entries, parts[1]), has_bit(128),
                              _mm512_permutex2var_epi16(parts[2], entries, parts[3]));
    const __m512i found = _mm512_mask_srli_epi16(pairs, has_bit(1), pairs, 8);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(y + i), _mm512_maskz_cvtepi16_epi8(~0u, found));
  }
#elif defined(ORTCORE_ISA_NEON)
  // A lookup selects among 64 bytes, and keeps what it was given for a larger index.
  for (; i + 16 <= count; i += 16) {
    uint8x16_t values = vld1q_u8(x + i), found = {};
    ORTCORE_UNROLL
    for (int part = 0; part < 4; ++part, values -= 64) {
      found = vqtbx4q_u8(found, vld1q_u8_x4(table + 64 * part), values);
    }
    vst1q_u8(y + i, found);
  }
#elif defined(ORTCORE_ISA_AVX2)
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

void accumulate(const uint8_t* __restrict x, uint8_t flip, int64_t* __restrict sums,
                int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += uint8_t(x[i] ^ flip);
}

}  // namespace

constinit const QuantizationKernels quantization_kernels = {
    widen_range, quantize, dequantize, combine, look_up, keep_larger, accumulate};

}  // namespace ortcore::cpu::ORTCORE_ISA

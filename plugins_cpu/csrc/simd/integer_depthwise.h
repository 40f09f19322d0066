// Depthwise convolution of bytes. Four taps are interleaved, so that each lane holds one channel's
// quad, and the dot products of a matmul apply.
#pragma once

#include "simd/dot.h"
#include "simd/integer_epilogue.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {

// Turns four vectors, each of one tap's bytes, into four vectors of quads, in channel order.
ORTCORE_INLINE void interleave_taps(Bits (&x)[4]) {
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  // Unpacking works within 128 bits, so each tap's groups of four channels are first dealt out.
  const Integers order = transposed_lanes<4>();
  ORTCORE_UNROLL
  for (Bits& tap : x) tap = Bits(shuffle(Floats(tap), Floats(tap), order));
#endif
#if defined(ORTCORE_ISA_AVX512)
  const __m512i a = __m512i(x[0]), b = __m512i(x[1]), c = __m512i(x[2]), d = __m512i(x[3]);
  const __m512i pairs[] = {_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d),
                           _mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d)};
  ORTCORE_UNROLL
  for (int v = 0; v < 4; v += 2) {
    x[v] = Bits(_mm512_unpacklo_epi16(pairs[v], pairs[v + 1]));
    x[v + 1] = Bits(_mm512_unpackhi_epi16(pairs[v], pairs[v + 1]));
  }
#elif defined(ORTCORE_ISA_AVX2)
  const __m256i a = __m256i(x[0]), b = __m256i(x[1]), c = __m256i(x[2]), d = __m256i(x[3]);
  const __m256i pairs[] = {_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d),
                           _mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)};
  ORTCORE_UNROLL
  for (int v = 0; v < 4; v += 2) {
    x[v] = Bits(_mm256_unpacklo_epi16(pairs[v], pairs[v + 1]));
    x[v + 1] = Bits(_mm256_unpackhi_epi16(pairs[v], pairs[v + 1]));
  }
#elif defined(ORTCORE_ISA_NEON)
  const uint8x16x2_t first = vzipq_u8(uint8x16_t(x[0]), uint8x16_t(x[1]));
  const uint8x16x2_t second = vzipq_u8(uint8x16_t(x[2]), uint8x16_t(x[3]));
  ORTCORE_UNROLL
  for (int v = 0; v < 4; v += 2) {
    const uint16x8x2_t quads =
        vzipq_u16(uint16x8_t(first.val[v / 2]), uint16x8_t(second.val[v / 2]));
    x[v] = Bits(quads.val[0]);
    x[v + 1] = Bits(quads.val[1]);
  }
#else
  uint8_t taps[4][kByteLanes], quads[kByteLanes][4];
  __builtin_memcpy(taps, x, sizeof taps);
  for (int channel = 0; channel < kByteLanes; ++channel) {
    for (int tap = 0; tap < 4; ++tap) quads[channel][tap] = taps[tap][channel];
  }
  __builtin_memcpy(x, quads, sizeof quads);
#endif
}

// Computes four vectors of columns, from column `j` of the strip. `Taps` is the depth, for filters
// with no zero point; or 0 for any filters.
template <typename Dot, int Taps>
void sum_taps(const IntegerGemm& gemm, const Strip& given, int64_t j,
              const PanelHeader* const* panels) {
  // The stores could alias anything that is not a local variable.
  const IntegerGemm p = gemm;
  const Strip strip = given;
  const ColumnTerms<4> terms(p, strip, j);
  const int64_t taps = Taps ? Taps : p.depth, count = smaller(kByteLanes, strip.columns - j);
  const bool has_b_zero = !Taps && p.b_zero.data;
  const uint32_t* weights[4];
  Bits first[4];
  for (int v = 0; v < 4; ++v) {
    const int64_t column = v * kLanes < count ? j + v * kLanes : j;  // Unused vectors repeat one.
    weights[v] =
        reinterpret_cast<const uint32_t*>(panels[column / kPanelWidth] + 1) + column % kPanelWidth;
    first[v] = load_bits(strip.column_sums + column) * Dot::kOffset;
    if (!strip.sums) first[v] += terms.offsets[v];
  }
  int64_t known_offsets[Taps + 1];
  for (int tap = 0; tap < Taps; ++tap) known_offsets[tap] = p.quad_offsets[tap];
  const int64_t* const offsets = Taps ? known_offsets : p.quad_offsets;
  const uint32_t input_offset =
      Dot::kOffset * uint32_t((taps + 3) / 4 * 4) - p.a_zero.at(0, 0) * uint32_t(taps);

  for (int64_t row = strip.top; row < strip.top + strip.rows; ++row) {
    const uint8_t* a = p.a + p.row_offsets[row] + strip.left + j;
    Bits sums[4] = {first[0], first[1], first[2], first[3]}, inputs[4] = {};
    const auto add_quad = [&](int64_t tap) __attribute__((always_inline)) {
      Bits x[4];
      ORTCORE_UNROLL
      for (int k = 0; k < 4; ++k) x[k] = tap + k < taps ? load_bits(a + offsets[tap + k]) : Bits{};
      interleave_taps(x);
      ORTCORE_UNROLL
      for (int v = 0; v < 4; ++v) {
        const typename Dot::Operand left = Dot::left(x[v]);
        Dot::add(sums[v], left, Dot::right(load_bits(weights[v] + tap / 4 * kPanelWidth)));
        if (has_b_zero) Dot::add(inputs[v], left, Dot::right(Bits{} + 0x01010101u));
      }
    };
    if constexpr (Taps) {
      ORTCORE_UNROLL
      for (int tap = 0; tap < Taps; tap += 4) add_quad(tap);
    } else {
      for (int64_t tap = 0; tap < taps; tap += 4) add_quad(tap);
    }
    ORTCORE_UNROLL
    for (int v = 0; v < 4; ++v) {
      if (has_b_zero) {
        sums[v] -=
            Bits(load_columns(p.b_zero, strip, j + v * kLanes, 0)) * (inputs[v] + input_offset);
      }
      if (strip.sums)
        store_bits(strip.sums + (row - strip.top) * kStripWidth + j + v * kLanes, sums[v]);
    }
    if (!strip.sums) terms.requantize<false>(sums, row * p.y_stride + strip.left + j, count);
  }
}

}  // namespace ortcore::cpu::ORTCORE_ISA

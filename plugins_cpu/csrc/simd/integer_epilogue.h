// The per-column terms that turn the sums of an 8-bit matmul into its results.
#pragma once

#include "kernels/integer_gemm.h"
#include "simd/rounding.h"

namespace ortcore::cpu::ORTCORE_ISA {

typedef uint32_t StoredBits __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));

ORTCORE_INLINE Bits load_bits(const void* x) { return *static_cast<const StoredBits*>(x); }
ORTCORE_INLINE void store_bits(void* y, Bits v) { *static_cast<StoredBits*>(y) = v; }

// The values of one vector of columns, which starts at column `j` of the strip.
template <typename T>
ORTCORE_INLINE Floats load_columns(PerLine<T> values, const Strip& strip, int64_t j, T otherwise) {
  if (!values.data || !values.step)
    return splat(__builtin_bit_cast(float, values.at(0, otherwise)));
  if (j >= strip.columns) return Floats{};
  T copy[kLanes] = {};
  const T* from = values.data + strip.left + j;
  if (j + kLanes <= strip.columns) return Floats(load_bits(from));
  __builtin_memcpy(copy, from, (strip.columns - j) * sizeof(T));
  return Floats(load_bits(copy));
}

// The terms for up to four vectors of columns, from column `left` of a strip.
template <int Vectors>
struct ColumnTerms {
  ORTCORE_INLINE ColumnTerms(const IntegerGemm& p, const Strip& strip, int64_t left)
      : zero(p.y_zero), is_signed(p.result == IntegerResult::Int8) {
    const float common = p.alpha * (p.a_scale.step ? 1 : p.a_scale.at(0, 1));
    const uint32_t a_zero = p.a_zero.step ? 0 : p.a_zero.at(0, 0);
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t j = left + v * kLanes;
      offsets[v] = Bits(load_columns(p.integer_bias, strip, j, 0));
      if (a_zero && j < strip.columns) offsets[v] -= load_bits(strip.column_sums + j) * a_zero;
      factors[v] = common * load_columns(p.b_scale, strip, j, 1.0f) / p.y_scale;
      biases[v] = p.bias.data ? load_columns(p.bias, strip, j, 0.0f) / p.y_scale : splat(-0.0f);
    }
  }

  // Writes `count` bytes of one row. `totals` are its sums plus `offsets`.
  ORTCORE_INLINE void requantize(const Bits (&totals)[Vectors], uint8_t* y, int64_t count) const {
    Floats steps[4];
    ORTCORE_UNROLL
    for (int v = 0; v < 4; ++v) {
      const int n = v % Vectors;
      steps[v] =
          multiply_add(__builtin_convertvector(Integers(totals[n]), Floats), factors[n], biases[n]);
    }
    store_quantized(y, steps, zero, is_signed, count);
  }

  Bits offsets[Vectors];
  Floats factors[Vectors], biases[Vectors];
  int32_t zero;
  bool is_signed;
};

}  // namespace ortcore::cpu::ORTCORE_ISA

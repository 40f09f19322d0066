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
      : y(static_cast<uint8_t*>(p.y)),
        addend(p.addend.data),
        zero(addend ? p.addend.sum_zero : p.y_zero),
        is_signed(p.result == IntegerResult::Int8) {
    if (addend) {
      lowest = float((is_signed ? -128 : 0) - p.y_zero);
      highest = lowest + 255;
      own_factor = p.y_scale / p.addend.sum_scale;
      addend_factor = p.addend.scale / p.addend.sum_scale;
      addend_zero = p.addend.zero;
    }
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

  // Writes `count` bytes of one row, from element `at` of y. `totals` are sums plus `offsets`.
  ORTCORE_INLINE void requantize(const Bits (&totals)[Vectors], int64_t at, int64_t count) const {
    Floats steps[Vectors];
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      steps[v] =
          multiply_add(__builtin_convertvector(Integers(totals[v]), Floats), factors[v], biases[v]);
    }
    write(steps, at, count);
  }

  // The same, from results in units of their scale.
  ORTCORE_INLINE void write(Floats (&steps)[Vectors], int64_t at, int64_t count) const {
    if (addend)
      is_signed ? add<true>(steps, addend + at, count) : add<false>(steps, addend + at, count);
    const Floats four[] = {steps[0], steps[1 % Vectors], steps[2 % Vectors], steps[3 % Vectors]};
    store_quantized(y + at, four, zero, is_signed, count);
  }

  // Each result is rounded and saturated first, just as if it had been stored.
  template <bool Signed>
  ORTCORE_INLINE void add(Floats (&steps)[Vectors], const uint8_t* other, int64_t count) const {
    const Floats shifter = splat(0x1.8p23f);  // Floats of this magnitude are integers.
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats own =
          at_most(at_least(splat(lowest), steps[v]), splat(highest)) + shifter - shifter;
      const Integers centred =
          load_first_quantized<Signed>(other + v * kLanes, count - v * kLanes) - addend_zero;
      steps[v] = multiply_add(own, splat(own_factor),
                              __builtin_convertvector(centred, Floats) * addend_factor);
    }
  }

  Bits offsets[Vectors];
  Floats factors[Vectors], biases[Vectors];
  uint8_t* y;
  const uint8_t* addend;
  int32_t zero;
  bool is_signed;
  float lowest = 0, highest = 0, own_factor = 0, addend_factor = 0;
  int32_t addend_zero = 0;
};

}  // namespace ortcore::cpu::ORTCORE_ISA

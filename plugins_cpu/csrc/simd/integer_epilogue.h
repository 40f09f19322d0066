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
      addend_offset = -float(p.addend.zero) * addend_factor;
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
  template <bool MayAdd>
  ORTCORE_INLINE void requantize(const Bits (&totals)[Vectors], int64_t at, int64_t count) const {
    Floats steps[Vectors];
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      steps[v] =
          multiply_add(__builtin_convertvector(Integers(totals[v]), Floats), factors[v], biases[v]);
    }
    write<MayAdd>(steps, at, count);
  }

  // The same, from results in units of their scale.
  template <bool MayAdd>
  ORTCORE_INLINE void write(Floats (&steps)[Vectors], int64_t at, int64_t count) const {
    if (MayAdd && addend)
      is_signed ? add<true>(steps, addend + at, count) : add<false>(steps, addend + at, count);
    const Floats four[] = {steps[0], steps[1 % Vectors], steps[2 % Vectors], steps[3 % Vectors]};
    store_quantized(y + at, four, zero, is_signed, count);
  }

  // Each result is rounded and saturated first, just as if it had been stored.
  template <bool Signed>
  ORTCORE_INLINE void add(Floats (&steps)[Vectors], const uint8_t* other, int64_t count) const {
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats own = round_to_even(at_most(at_least(splat(lowest), steps[v]), splat(highest)));
      const Integers bytes = load_first_quantized<Signed>(other + v * kLanes, count - v * kLanes);
      const Floats term = multiply_add(__builtin_convertvector(bytes, Floats), splat(addend_factor),
                                       splat(addend_offset));
      steps[v] = multiply_add(own, splat(own_factor), term);
    }
  }

  Bits offsets[Vectors];
  Floats factors[Vectors], biases[Vectors];
  uint8_t* y;
  const uint8_t* addend;
  int32_t zero;
  bool is_signed;
  float lowest = 0, highest = 0, own_factor = 0, addend_factor = 0, addend_offset = 0;
};

// Requantises a tile's sums, which include `offsets`. One call for each tile spreads the stores
// among the multiplications. Inlined into every tile, it would be slower and ten times the size.
template <int Vectors>
[[gnu::noinline]] void requantize_tile(const ColumnTerms<Vectors>& given,
                                       const Bits (*sums)[Vectors], int rows, int64_t at,
                                       int64_t stride, int64_t count) {
  const auto write = [&]<bool MayAdd>(int64_t length) __attribute__((always_inline)) {
    const ColumnTerms<Vectors> terms = given;  // The stores cannot alias a local copy.
    ORTCORE_DO_NOT_UNROLL
    for (; rows > 0; --rows, at += stride) terms.template requantize<MayAdd>(*sums++, at, length);
  };
  if (count != Vectors * kLanes) return write.template operator()<true>(count);
  if (given.addend) return write.template operator()<true>(Vectors * kLanes);
  write.template operator()<false>(Vectors * kLanes);
}

}  // namespace ortcore::cpu::ORTCORE_ISA

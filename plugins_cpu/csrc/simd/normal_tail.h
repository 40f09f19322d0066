// The tail of the normal distribution, as a polynomial for each of 32 intervals. AVX-512 looks up a
// coefficient for every lane in one instruction, so this takes half the work of an exponential.
#pragma once

#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {

struct NormalTailTable {
  static constexpr int kIntervals = 32, kDegree = 4;
  static constexpr float kPerUnit = 5;

  // P(X > (i + t) / kPerUnit) is the sum of coefficients[n][i] * t^n to within 1e-8, for
  // |t| <= 1/2. The last interval is left as zero.
  alignas(64) float coefficients[kDegree + 1][kIntervals] = {};

  consteval NormalTailTable() {
    constexpr int kTerms = 24;
    double tail = 0.5, density = 0.3989422804014327;  // 1 / sqrt(2 pi).
    for (int i = 0; i + 1 < kIntervals; ++i) {
      // Taylor's series, from the equation tail''(a) = -a tail'(a).
      double c[kTerms] = {tail, -density / kPerUnit};
      for (int n = 0; n + 2 < kTerms; ++n) {
        c[n + 2] = -(i * (n + 1) * c[n + 1] + n * c[n]) / (kPerUnit * kPerUnit * (n + 1) * (n + 2));
      }
      tail = density = 0;  // The series at t = 1 starts the next interval.
      for (int n = 0; n < kTerms; ++n) tail += c[n], density -= n * c[n] * kPerUnit;
      // The polynomial of lower degree that is nearest to t^5 is 5 t^3 / 16 - 5 t / 256.
      c[3] += c[5] * 5 / 16, c[1] -= c[5] * 5 / 256;
      for (int n = 0; n <= kDegree; ++n) coefficients[n][i] = static_cast<float>(c[n]);
    }
  }
};

inline constexpr NormalTailTable kNormalTail;

// P(X > a) for a >= 0. It is zero from 6.1 on.
ORTCORE_INLINE Floats normal_tail(Floats a) {
  using Table = NormalTailTable;
  const Floats scale = splat(Table::kPerUnit), rounder = splat(0x1.8p23f);
  a = at_most(a, splat((Table::kIntervals - 1) / Table::kPerUnit));
  const Floats rounded = multiply_add(a, scale, rounder);  // Its lowest bits are the interval.
  const Floats t = multiply_add(a, scale, rounder - rounded);
  const auto coefficient = [=](int n) -> Floats {
    const float* row = kNormalTail.coefficients[n];
    return _mm512_permutex2var_ps(load(row), __m512i(rounded), load(row + kLanes));
  };
  Floats sum = coefficient(Table::kDegree);
  ORTCORE_UNROLL
  for (int n = Table::kDegree - 1; n >= 0; --n) sum = multiply_add(sum, t, coefficient(n));
  return sum;
}

}  // namespace ortcore::cpu::ORTCORE_ISA

// Loops over runs of floats whose length need not be a multiple of the vector's.
#pragma once

#include "simd/bundle.h"

namespace ortcore::cpu::ORTCORE_ISA {

// y[i] = function(inputs[i]...). `y` may be one of the inputs.
template <typename Function, typename... Pointers>
ORTCORE_INLINE void transform(float* y, int64_t count, Function function, Pointers... inputs) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(y + i, function(load(inputs + i)...));
  if (i < count) store_first(y + i, function(load_first(inputs + i, count - i)...), count - i);
}

// The same for a long function of one input, which takes a bundle as well as a vector.
template <typename Function>
ORTCORE_INLINE void transform_in_bundles(float* y, int64_t count, Function function,
                                         const float* x) {
  constexpr int64_t kSize = Bundle::kVectors * kLanes;
  int64_t i = 0;
  for (; i + kSize <= count; i += kSize) store(y + i, function(load_bundle(x + i)));
  transform(y + i, count - i, function, x + i);
}

// Combines term(x[i]) over the run, lane by lane, in four chains to hide the latency.
template <typename Term, typename Combine>
ORTCORE_INLINE Floats fold(const float* x, int64_t count, float identity, Term term,
                           Combine combine) {
  Floats a = splat(identity), b = a, c = a, d = a;
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    a = combine(a, term(load(x + i)));
    b = combine(b, term(load(x + i + kLanes)));
    c = combine(c, term(load(x + i + 2 * kLanes)));
    d = combine(d, term(load(x + i + 3 * kLanes)));
  }
  for (; i + kLanes <= count; i += kLanes) a = combine(a, term(load(x + i)));
  if (i < count)
    b = combine(b, keep_first(term(load_first(x + i, count - i)), count - i, identity));
  return combine(combine(a, b), combine(c, d));
}

// The sum of term(x[i]). Blocks are added up in double, so the error does not grow with the count.
template <typename Term>
ORTCORE_INLINE double sum_over(const float* x, int64_t count, Term term) {
  constexpr int64_t kBlock = 128 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < count; i += kBlock) {
    total += sum_of_lanes(
        fold(x + i, smaller(kBlock, count - i), 0, term, [](Floats a, Floats b) { return a + b; }));
  }
  return total;
}

ORTCORE_INLINE float max_over(const float* x, int64_t count) {
  return max_of_lanes(fold(
      x, count, -kInfinity, [](Floats v) { return v; },
      [](Floats a, Floats b) { return maximum(a, b); }));
}

}  // namespace ortcore::cpu::ORTCORE_ISA

// Several vectors whose operations are interleaved through a long calculation.
//
// A processor does not look far enough ahead to overlap two long chains of dependent operations
// that follow one another, so a function such as GELU waits on latency unless they alternate.
#pragma once

#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {

struct Bundle {
  static constexpr int kVectors = 6;  // With two live values each, they fit in 16 registers.

  Floats vectors[kVectors];
};

// One stage of a calculation. A function made only of these takes a vector or a bundle alike.
template <typename Stage, typename... Others>
ORTCORE_INLINE Floats each(Stage stage, Floats first, Others... others) {
  return stage(first, others...);
}

template <typename Stage, typename... Others>
ORTCORE_INLINE Bundle each(Stage stage, Bundle first, Others... others) {
  Bundle result;
  ORTCORE_UNROLL
  for (int i = 0; i < Bundle::kVectors; ++i) {
    result.vectors[i] = stage(first.vectors[i], others.vectors[i]...);
  }
  return result;
}

ORTCORE_INLINE Bundle load_bundle(const float* x, int64_t stride = kLanes) {
  Bundle bundle;
  ORTCORE_UNROLL
  for (int i = 0; i < Bundle::kVectors; ++i) bundle.vectors[i] = load(x + i * stride);
  return bundle;
}

ORTCORE_INLINE void store(float* y, Bundle bundle, int64_t stride = kLanes) {
  ORTCORE_UNROLL
  for (int i = 0; i < Bundle::kVectors; ++i) store(y + i * stride, bundle.vectors[i]);
}

}  // namespace ortcore::cpu::ORTCORE_ISA

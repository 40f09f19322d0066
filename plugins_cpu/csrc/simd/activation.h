// Splits a fused activation into what is cheap enough to do in registers, and the rest.
#pragma once

#include "kernels/elementwise.h"
#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {

struct SplitActivation {
  ORTCORE_INLINE explicit SplitActivation(Unary function) : rest(function) {
    if (function.kind == UnaryKind::Relu) {
      low = 0;
      rest.kind = UnaryKind::Identity;
    } else if (function.kind == UnaryKind::Clip && function.alpha <= function.beta) {
      low = function.alpha;
      high = function.beta;
      rest.kind = UnaryKind::Identity;
    }
  }

  ORTCORE_INLINE bool has_rest() const { return rest.kind != UnaryKind::Identity; }
  ORTCORE_INLINE void apply_rest(float* values, int64_t count) const {
    if (has_rest()) elementwise_kernels.unary(rest, values, values, count);
  }

  float low = -kInfinity, high = kInfinity;  // The bounds to clamp to, before `rest` is applied.
  Unary rest;
};

}  // namespace ortcore::cpu::ORTCORE_ISA

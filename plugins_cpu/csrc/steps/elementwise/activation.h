// The activation that Python's `_epilogues.py` fuses into a step.
#pragma once

#include "engine/attributes.h"
#include "kernels/elementwise.h"

namespace ortcore::cpu {

inline Unary fused_activation(const Attributes& attributes) {
  if (!attributes.has("activation")) return {};
  using enum UnaryKind;
  constexpr UnaryKind kKinds[] = {Relu,      LeakyRelu, Clip, Sigmoid, HardSigmoid,
                                  HardSwish, Swish,     Tanh, Gelu,    GeluTanh};
  const int index =
      attributes.choice("activation", {"Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid",
                                       "HardSwish", "Swish", "Tanh", "Gelu", "GeluTanh"});
  return {kKinds[index], static_cast<float>(attributes.real("activation_alpha")),
          static_cast<float>(attributes.real("activation_beta"))};
}

}  // namespace ortcore::cpu

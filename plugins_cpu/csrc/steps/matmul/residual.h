// The residual that a matmul step adds to its result, before its activation.
#pragma once

#include "engine/step.h"
#include "kernels/elementwise.h"

namespace ortcore::cpu {

// y = activation(a + b), where `a` and `b` broadcast to the shape of `y`.
void add_and_activate(const Slot& a, const Slot& b, Unary activation, Slot& y, int threads);

// Writes the step's only output. `multiply(y, addend, activation)` computes the matmul of `x`,
// whose result has the shape `shape`, into `y`. `addend` is null, or has as many elements as `y`.
template <typename Multiply>
void multiply_with_residual(Call& call, const Slot& x, const Slot& residual, const Shape& shape,
                            Unary activation, Multiply multiply) {
  const Shape result = broadcast_shapes(shape, residual.shape);
  // Whether the residual broadcasts is often known only at run time.
  if (element_count(result) != residual.size || element_count(shape) != residual.size) {
    Slot& partial = call.temporary(x.type, shape);
    multiply(partial, nullptr, Unary{});
    Slot& y = call.output(0, x.type, result);
    return add_and_activate(partial, residual, activation, y, call.threads());
  }
  Slot& y = residual.bytes == x.bytes ? call.output(0, x.type, result)
                                      : call.output_over({&residual}, 0, x.type, result);
  multiply(y, residual.data<float>(), activation);
}

}  // namespace ortcore::cpu

// One fully connected layer of every expert, with float32 weights or weights quantised in blocks.
#pragma once

#include <optional>

#include "engine/step.h"
#include "kernels/block_weights.h"

namespace ortcore::cpu {

// How `_operators/experts.py` packed a layer's quantised weights, one expert after another.
struct PackedExperts {
  BlockLayout layout;
  Shape shape;  // [experts, outputs, inputs], as float32 weights would have.
  bool allows_int8;

  // Reads the attributes of FC1, FC2 or FC3. Returns nothing if that layer is not quantised.
  static std::optional<PackedExperts> of(const Attributes& attributes, int number);
};

// A view of a call's operands.
class ExpertLayer {
 public:
  // `number` is 1 for FC1, and so on. Its weights are input `2 * number + 1`, and its bias follows.
  ExpertLayer(Call& call, int number, const std::optional<PackedExperts>& packed);

  int64_t experts() const { return shape_[0]; }
  int64_t outputs() const { return shape_[1]; }
  int64_t inputs() const { return shape_[2]; }
  // Refuses weights or a bias of any other shape.
  void require(int64_t experts, int64_t outputs, int64_t inputs) const;

  int64_t workspace_nbytes(int64_t rows, int threads) const;
  // y = x @ transpose(weights[expert]) + bias[expert], for contiguous rows.
  void multiply(int64_t expert, const float* x, int64_t rows, float* y, std::byte* workspace,
                int threads) const;

 private:
  int number_;
  const PackedExperts* packed_;
  const Slot &weights_, *bias_;
  const Shape& shape_;
};

}  // namespace ortcore::cpu

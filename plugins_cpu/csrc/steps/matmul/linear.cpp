// Float32 matmuls with packed weights: y = activation(alpha * (x @ w) + bias + residual).
#include "engine/helper.h"
#include "engine/step.h"
#include "math/gemm.h"
#include "steps/elementwise/activation.h"
#include "steps/matmul/residual.h"

namespace ortcore::cpu {
namespace {

size_t packed_nbytes(int64_t depth, int64_t columns, bool is_bfloat16) {
  byte_count(ElementType::Float32, Shape{depth, columns});  // Refuses sizes that could overflow.
  return byte_count(ElementType::Float32, Shape{depth, packed_size(1, columns)}) /
         (is_bfloat16 ? 2 : 1);
}

// Inputs: x, an optional residual, and then for each output its weights and an optional bias.
// Only a step with one output takes a residual.
class Linear : public Step {
 public:
  explicit Linear(const Attributes& attributes)
      : depth_(attributes.integer("depth")),
        columns_(attributes.integers("columns")),
        is_bfloat16_(attributes.flag("narrow")),
        alpha_(static_cast<float>(attributes.real("alpha"))),
        activation_(fused_activation(attributes)) {
    if (columns_.empty()) refuse("it has no weights");
    for (int64_t columns : columns_)
      nbytes_.push_back(packed_nbytes(depth_, columns, is_bfloat16_));
  }

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() == 0 || x.shape.back() != depth_) {
      refuse("A has the shape ", x.shape, ", but B has ", depth_, " rows");
    }
    Shape shape = x.shape;
    shape.back() = columns_[0];
    if (const Slot* residual = call.optional_input(1)) {
      const auto multiply = [&](Slot& y, const float* addend, Unary activation) {
        Gemm gemm = plan(call, x, 0, y);
        gemm.epilogue = {alpha_, gemm.epilogue.bias, addend, gemm.columns, activation};
        multiply_packed(gemm, call.threads());
      };
      return multiply_with_residual(call, x, *residual, shape, activation_, multiply);
    }

    SmallVector<Gemm> gemms;
    for (size_t index = 0; index < columns_.size(); ++index) {
      shape.back() = columns_[index];
      gemms.push_back(plan(call, x, index, call.output(index, x.type, shape)));
    }
    multiply_packed(gemms, call.threads());
  }

 private:
  Gemm plan(Call& call, const Slot& x, size_t index, Slot& y) const {
    const int64_t columns = columns_[index];
    const Slot &weights = call.input(2 + 2 * index), *bias = call.optional_input(3 + 2 * index);
    if (weights.nbytes() != nbytes_[index] || (bias && bias->size != columns)) {
      refuse("the weights or the bias do not fit ", depth_, " rows and ", columns, " columns");
    }
    return {product(x.shape.first(x.rank() - 1)),
            columns,
            depth_,
            {x.data<float>(), depth_},
            {reinterpret_cast<const float*>(weights.bytes)},
            y.data<float>(),
            columns,
            {alpha_, bias ? bias->data<float>() : nullptr, nullptr, 0, activation_},
            is_bfloat16_};
  }

  int64_t depth_;
  std::vector<int64_t> columns_;
  std::vector<size_t> nbytes_;
  bool is_bfloat16_;
  float alpha_;
  Unary activation_;
};

// Packs the first array, a depth x columns matrix or its transpose, into the second.
int64_t pack_weights(Helper::Arrays arrays, const Attributes& settings) {
  const int64_t depth = settings.integer("depth"), columns = settings.integer("columns");
  const bool is_bfloat16 = settings.flag("narrow");
  if (arrays.size() != 2 || arrays[1].size() != packed_nbytes(depth, columns, is_bfloat16) ||
      arrays[0].size() != depth * columns * sizeof(float)) {
    refuse("the arrays do not fit a matrix of ", depth, " x ", columns);
  }
  const auto* source = reinterpret_cast<const float*>(arrays[0].data());
  const auto pack = is_bfloat16 ? pack_bfloat16_matrix : pack_matrix;
  pack(settings.flag("transposed") ? Matrix{source, 1, depth} : Matrix{source, columns, 1}, depth,
       columns, reinterpret_cast<float*>(arrays[1].data()),
       static_cast<int>(settings.integer("threads")));
  return 0;
}

int64_t panel_width(Helper::Arrays, const Attributes&) { return gemm_kernels().panel_width; }

const Registration kLinear("Linear", make<Linear>);
const Helper kPackWeights("pack_weights", pack_weights);
const Helper kPanelWidth("panel_width", panel_width);

}  // namespace
}  // namespace ortcore::cpu

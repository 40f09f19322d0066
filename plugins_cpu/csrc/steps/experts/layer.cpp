#include "steps/experts/layer.h"

#include "math/block_gemm.h"
#include "math/gemm.h"

namespace ortcore::cpu {
namespace {

BlockGemm block_gemm(const PackedExperts& packed, int64_t rows) {
  return {.layout = packed.layout,
          .rows = rows,
          .depth = packed.shape[2],
          .allows_int8 = packed.allows_int8};
}

}  // namespace

std::optional<PackedExperts> PackedExperts::of(const Attributes& attributes, int number) {
  const std::string prefix = "fc" + std::to_string(number) + "_";
  if (!attributes.has(prefix + "shape")) return {};
  const auto integer = [&](const char* name) { return attributes.integer(prefix + name); };
  const BlockLayout layout = {
      .format = BlockFormat(attributes.choice(prefix + "format", {"int2", "int4", "int8"})),
      .block_size = integer("block_size"),
      .scale_bits = static_cast<int>(integer("scale_bits")),
      .zero_bits = static_cast<int>(integer("zero_bits"))};
  return PackedExperts{layout, Shape(Dimensions(attributes.integers(prefix + "shape"))),
                       attributes.flag("allows_int8")};
}

ExpertLayer::ExpertLayer(Call& call, int number, const std::optional<PackedExperts>& packed)
    : number_(number),
      packed_(packed ? &*packed : nullptr),
      weights_(call.input(2 * number + 1)),
      bias_(call.optional_input(2 * number + 2)),
      shape_(packed ? packed->shape : weights_.shape) {
  if (shape_.size() != 3 || element_count(shape_) == 0) {
    refuse("FC", number, "'s weights must be [experts, outputs, inputs], not ", shape_);
  }
  if (packed && static_cast<int64_t>(weights_.nbytes()) !=
                    experts() * packed_block_nbytes(packed->layout, inputs(), outputs())) {
    refuse("FC", number, "'s packed weights do not fit the shape ", shape_);
  }
}

void ExpertLayer::require(int64_t experts, int64_t outputs, int64_t inputs) const {
  if (const Shape wanted = {experts, outputs, inputs}; !(shape_ == wanted)) {
    refuse("FC", number_, "'s weights must be ", wanted, ", not ", shape_);
  }
  if (const Shape wanted = {experts, outputs}; bias_ && !(bias_->shape == wanted)) {
    refuse("FC", number_, "'s bias must be ", wanted, ", not ", bias_->shape);
  }
}

int64_t ExpertLayer::workspace_nbytes(int64_t rows, int threads) const {
  return packed_ ? block_workspace_nbytes(block_gemm(*packed_, rows), threads) : 0;
}

void ExpertLayer::multiply(int64_t expert, const float* x, int64_t rows, float* y,
                           std::byte* workspace, int threads) const {
  const Epilogue epilogue = {.bias = bias_ ? bias_->data<float>() + expert * outputs() : nullptr};
  if (!packed_) {
    const Matrix weights = {weights_.data<float>() + expert * outputs() * inputs(), 1, inputs()};
    return cpu::multiply(
        {rows, outputs(), inputs(), {x, inputs()}, weights, y, outputs(), epilogue}, threads);
  }
  const BlockMatrix matrix = {.packed = weights_.bytes + weights_.nbytes() / experts() * expert,
                              .columns = outputs(),
                              .y = y,
                              .epilogue = epilogue};
  BlockGemm gemm = block_gemm(*packed_, rows);
  gemm.a = x;
  gemm.matrices = {&matrix, 1};
  multiply_blocks(gemm, workspace, threads);
}

}  // namespace ortcore::cpu

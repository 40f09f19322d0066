// Matmuls with weights that stay quantised in blocks: MatMulNBits and MatMulBnb4.
#include <algorithm>

#include "engine/helper.h"
#include "engine/step.h"
#include "math/block_gemm.h"
#include "steps/elementwise/activation.h"
#include "steps/matmul/residual.h"

namespace ortcore::cpu {
namespace {

BlockLayout layout_from(const Attributes& attributes) {
  const auto bits = [&](const char* name) { return attributes.integer(name) == 16 ? 16 : 32; };
  BlockLayout layout = {
      .format = BlockFormat(attributes.choice("format", {"int2", "int4", "int8", "lookup4"})),
      .block_size = attributes.integer("block_size"),
      .scale_bits = bits("scale_bits"),
      .zero_bits = attributes.flag("zero_bits") ? bits("zero_bits") : 0};
  if (layout.block_size < 16 || layout.block_size % 16) {
    refuse("block_size is ", layout.block_size, " where a multiple of 16 was expected");
  }
  const std::vector<double>& levels = attributes.reals("levels");
  std::copy_n(levels.begin(), std::min(levels.size(), std::size(layout.levels)), layout.levels);
  return layout;
}

int64_t checked_nbytes(const BlockLayout& layout, int64_t depth, int64_t columns) {
  if (depth < 0 || columns < 0) refuse("it cannot take ", depth, " x ", columns, " weights");
  // Refuses sizes that could overflow. No weight takes as many as 16 bits, with its block's header.
  checked_multiply(checked_multiply(checked_add(depth, layout.block_size), 16),
                   checked_add(columns, block_weight_kernels().panel_width));
  return packed_block_nbytes(layout, depth, columns);
}

// Inputs: A, an optional residual, and then each matrix's packed weights and optional bias. There
// is an output for each matrix, unless the step is gated: see `BlockGemm::is_gated`. The residual
// and the activation belong to the first matrix. Any further inputs are the next
// matmul's weights, which are only prefetched.
class BlockMatMul : public Step {
 public:
  explicit BlockMatMul(const Attributes& attributes)
      : layout_(layout_from(attributes)),
        depth_(attributes.integer("depth")),
        columns_(attributes.integers("columns")),
        is_gated_(attributes.flag("gated")),
        allows_int8_(attributes.flag("allows_int8")),
        activation_(fused_activation(attributes)) {
    if (columns_.empty()) refuse("it has no weights");
    if (is_gated_ && (columns_.size() != 2 || columns_[0] != columns_[1])) {
      refuse("a gate needs two matrices of one shape");
    }
    for (int64_t columns : columns_) nbytes_.push_back(checked_nbytes(layout_, depth_, columns));
  }

  void run(Call& call) const override {
    const Slot& a = call.input(0);
    if (a.rank() == 0 || a.shape.back() != depth_) {
      refuse("A has the shape ", a.shape, ", but K is ", depth_);
    }
    Shape shape = a.shape;
    shape.back() = columns_[0];
    if (columns_.size() == 1 && call.input(2).size == 0) return write_bias(call, shape);

    SmallVector<BlockMatrix> matrices;
    for (size_t index = 0; index < columns_.size(); ++index) {
      const Slot& packed = call.input(2 + 2 * index);
      if (packed.size == 0 || packed.size != nbytes_[index] / 4) {
        refuse("the weights do not fit K = ", depth_, " and N = ", columns_[index]);
      }
      matrices.push_back({.packed = reinterpret_cast<const std::byte*>(packed.data<uint32_t>()),
                          .columns = columns_[index],
                          .epilogue = {.bias = bias(call, index)}});
    }
    const auto multiply = [&](Slot& y, const float* addend, Unary activation) {
      matrices[0].y = y.data<float>();
      matrices[0].epilogue = {1, matrices[0].epilogue.bias, addend, columns_[0], activation};
      BlockGemm gemm = {layout_,  a.size / depth_, depth_,      a.data<float>(),
                        matrices, is_gated_,       allows_int8_};
      for (size_t index : {0, 1}) {
        if (const Slot* next = call.optional_input(2 + 2 * columns_.size() + index)) {
          gemm.upcoming[index] = {next->bytes, next->nbytes()};
        }
      }
      const int threads = call.threads();
      multiply_blocks(gemm, call.scratch<std::byte>(block_workspace_nbytes(gemm, threads)),
                      threads);
    };
    if (const Slot* residual = call.optional_input(1)) {
      return multiply_with_residual(call, a, *residual, shape, activation_, multiply);
    }
    Slot& first = call.output(0, a.type, shape);
    for (size_t index = 1; index < columns_.size() && !is_gated_; ++index) {
      shape.back() = columns_[index];
      matrices[index].y = call.output(index, a.type, shape).data<float>();
    }
    multiply(first, nullptr, activation_);
  }

 private:
  const float* bias(Call& call, size_t index) const {
    const Slot* bias = call.optional_input(3 + 2 * index);
    if (bias && bias->size != columns_[index]) {
      refuse("the bias has ", bias->size, " elements, but N is ", columns_[index]);
    }
    return bias ? bias->data<float>() : nullptr;
  }

  // No weights at all stand for a matrix of zeros, as in onnxruntime. Nothing is fused with those.
  void write_bias(Call& call, const Shape& shape) const {
    const float* row = bias(call, 0);
    Slot& y = call.output(0, call.input(0).type, shape);
    float* to = y.data<float>();
    for (int64_t i = 0; i < y.size; ++i) to[i] = row ? row[i % columns_[0]] : 0;
  }

  BlockLayout layout_;
  int64_t depth_;
  std::vector<int64_t> columns_, nbytes_;
  bool is_gated_, allows_int8_;
  Unary activation_;
};

// Returns the size of a packed matrix in bytes. Given the arrays (target, weights, float32 scales,
// float32 zero points), it also packs the matrix.
int64_t pack(Helper::Arrays arrays, const Attributes& settings) {
  const BlockLayout layout = layout_from(settings);
  const int64_t depth = settings.integer("depth"), columns = settings.integer("columns");
  const size_t nbytes = checked_nbytes(layout, depth, columns);
  if (arrays.empty()) return nbytes;
  const size_t blocks = columns * ((depth + layout.block_size - 1) / layout.block_size);
  if (arrays.size() != 4 || arrays[0].size() != nbytes ||
      arrays[1].size() != blocks * layout.block_size * bits_of(layout.format) / 8 ||
      arrays[2].size() != 4 * blocks || arrays[3].size() != (layout.zero_bits ? 4 * blocks : 0)) {
    refuse("the weights do not fit K = ", depth, " and N = ", columns);
  }
  pack_blocks(layout, depth, columns, arrays[1].data(), reinterpret_cast<float*>(arrays[2].data()),
              reinterpret_cast<float*>(arrays[3].data()), arrays[0].data(),
              static_cast<int>(settings.integer("threads")));
  return nbytes;
}

int64_t panel_width(Helper::Arrays, const Attributes&) {
  return block_weight_kernels().panel_width;
}

const Registration kBlockMatMul("BlockMatMul", make<BlockMatMul>);
const Helper kPackBlocks("pack_blocks", pack);
const Helper kBlockPanelWidth("block_panel_width", panel_width);

}  // namespace
}  // namespace ortcore::cpu

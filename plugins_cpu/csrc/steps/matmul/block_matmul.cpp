// MatMulNBits, with weights that stay compressed. `_operators/block_weights.py` lays them out.
#include <algorithm>

#include "engine/step.h"
#include "kernels/block_weights.h"
#include "kernels/gemm.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Up to this many rows, decoding the weights for each row costs less than expanding them once.
constexpr int64_t kFewRows = 2;
constexpr int64_t kScratchFloats = 4096, kMostRows = 192, kWidestPanel = 64;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Inputs: A, the words, the scales, optional zero points, and an optional bias. No words at all
// stand for a matrix of zeros, as in onnxruntime.
class BlockMatMul : public Step {
 public:
  explicit BlockMatMul(const Attributes& attributes)
      : depth_(attributes.integer("K")),
        columns_(attributes.integer("N")),
        bits_(attributes.integer("bits")),
        block_size_(attributes.integer("block_size")),
        width_(gemm_kernels().panel_width) {
    if (depth_ < 0 || columns_ < 0 || (bits_ != 2 && bits_ != 4 && bits_ != 8) ||
        block_size_ < 16 || block_size_ % 16) {
      refuse("it cannot take ", depth_, " x ", columns_, " weights of ", bits_,
             " bits in blocks of ", block_size_);
    }
    checked_multiply(checked_multiply(checked_add(depth_, block_size_), 8),
                     checked_add(columns_, width_));
    blocks_ = divide_up(depth_, block_size_);
    panels_ = divide_up(columns_, width_);
  }

  void run(Call& call) const override {
    const Slot &a = call.input(0), &words = call.input(1), &scales = call.input(2);
    const Slot *zeros = call.optional_input(3), *bias = call.optional_input(4);
    if (a.rank() == 0 || a.shape.back() != depth_) {
      refuse("A has the shape ", a.shape, ", but K is ", depth_);
    }
    if (bias && bias->size != columns_) {
      refuse("the bias has ", bias->size, " elements, but N is ", columns_);
    }
    Shape shape = a.shape;
    shape.back() = columns_;
    if (words.size == 0) return write_bias(call.output(0, a.type, shape), bias);
    const int64_t count = panels_ * blocks_ * width_;
    if (words.size != count * block_size_ * bits_ / 32 || scales.size != count ||
        (zeros && zeros->size != count)) {
      refuse("the weights do not fit K = ", depth_, " and N = ", columns_);
    }
    const BlockPanel weights = {words.data<uint32_t>(), scales.data<float>(),
                                zeros ? zeros->data<float>() : nullptr, int(bits_), block_size_};
    const Gemm whole = {.rows = a.size / depth_,
                        .a = {a.data<float>(), depth_},
                        .c = call.output(0, a.type, shape).data<float>(),
                        .c_stride = columns_,
                        .epilogue = {.bias = bias ? bias->data<float>() : nullptr}};
    if (whole.rows > kFewRows) return run_expanded(whole, weights, call.threads());
    run_rows(call, whole, weights);
  }

 private:
  void write_bias(Slot& y, const Slot* bias) const {
    float* to = y.data<float>();
    for (int64_t i = 0; i < y.size; ++i) to[i] = bias ? bias->data<float>()[i % columns_] : 0;
  }

  BlockPanel panel_of(BlockPanel weights, int64_t index) const {
    const int64_t first = index * blocks_ * width_;
    weights.words += first * block_size_ * bits_ / 32;
    weights.scales += first;
    if (weights.zeros) weights.zeros += first;
    return weights;
  }

  void run_rows(Call& call, const Gemm& whole, const BlockPanel& weights) const {
    const int64_t padded = blocks_ * block_size_;
    float* a = call.scratch<float>(whole.rows * padded);
    for (int64_t row = 0; row < whole.rows; ++row) {
      float* end = std::copy_n(whole.a.from(row, 0).data, depth_, a + row * padded);
      std::fill_n(end, padded - depth_, 0);
    }
    const float* bias = whole.epilogue.bias;
    const int64_t grain = divide_up(1 << 15, padded * width_);
    parallel_for(call.threads(), panels_, grain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        for (int64_t row = 0; row < whole.rows; ++row) {
          alignas(64) float results[kWidestPanel];
          block_weight_kernels().multiply_row(panel_of(weights, index), a + row * padded, blocks_,
                                              results);
          const int64_t left = index * width_;
          for (int64_t j = 0; j < std::min(width_, columns_ - left); ++j) {
            whole.c[row * columns_ + left + j] = bias ? results[j] + bias[left + j] : results[j];
          }
        }
      }
    });
  }

  void run_expanded(const Gemm& whole, const BlockPanel& weights, int threads) const {
    const int64_t row_blocks = divide_up(whole.rows, kMostRows);
    const int64_t height = divide_up(whole.rows, row_blocks), slice = kScratchFloats / width_;
    parallel_for(threads, row_blocks * panels_, 1, [&](int64_t begin, int64_t end) {
      alignas(64) float expanded[kScratchFloats];
      for (int64_t task = begin; task < end; ++task) {
        const int64_t top = task / panels_ * height, left = task % panels_ * width_;
        Gemm part = whole;
        part.rows = std::min(height, whole.rows - top);
        part.columns = std::min(width_, columns_ - left);
        part.b = {expanded, width_};
        part.c += top * columns_ + left;
        if (part.epilogue.bias) part.epilogue.bias += left;
        for (int64_t k = 0; part.rows > 0 && k < depth_; k += slice) {
          part.depth = std::min(slice, depth_ - k);
          part.a = whole.a.from(top, k);
          block_weight_kernels().expand(panel_of(weights, task % panels_), k,
                                        divide_up(part.depth, 16) * 16, expanded);
          gemm_kernels().multiply_panel(part, nullptr, 0);
          part.epilogue = {.addend = part.c, .addend_stride = columns_};
        }
      }
    });
  }

  int64_t depth_, columns_, bits_, block_size_, width_, blocks_, panels_;
};

const Registration kBlockMatMul("BlockMatMul", make<BlockMatMul>);

}  // namespace
}  // namespace ortcore::cpu

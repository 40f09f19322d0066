// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, between float32 and whole bytes.
#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/elementwise.h"
#include "kernels/quantization.h"
#include "parallel/parallel_for.h"
#include "steps/quantization/integer_operands.h"

namespace ortcore::cpu {
namespace {

constexpr Types<uint8_t, int8_t, uint16_t, int16_t> kQuantizedTypes;

// Elements that are consecutive in memory, as are their parameters if `step` is 1.
struct Run {
  int64_t first, count, parameter, step;
};

// Which scale and zero point each element of a tensor has.
class Granularity {
 public:
  Granularity(const Slot& x, const Slot& scale, const Slot* zero, int64_t axis, int64_t block)
      : size_(x.size), length_(x.size), block_(x.size) {
    if (zero && !(zero->shape == scale.shape) && (zero->size != 1 || scale.size != 1)) {
      refuse("the zero point has the shape ", zero->shape, ", but the scale has ", scale.shape);
    }
    if (block < 0) refuse("block_size is ", block, " where 0 or more was expected");
    if (scale.size == 1) return;
    const size_t index = checked_axis(axis, x.rank());
    length_ = x.shape[index];
    inner_ = product(x.shape.from(index + 1));
    block_ = std::clamp<int64_t>(block, 1, std::max<int64_t>(length_, 1));
    blocks_ = (length_ + block_ - 1) / block_;
    is_blocked_ = block > 0;
    Shape expected = is_blocked_ ? x.shape : Shape{length_};
    if (is_blocked_) expected[index] = blocks_;
    if (!(scale.shape == expected)) {
      refuse("the scale has the shape ", scale.shape, " where ", expected, " was expected");
    }
  }

  template <typename Visit>
  void for_each_run(int threads, Visit visit) const {
    parallel_for(threads, size_, kCheapGrain, [&](int64_t begin, int64_t end) {
      while (begin < end) {
        Run run = run_at(begin);
        run.count = std::min(run.count, end - begin);
        visit(run);
        begin += run.count;
      }
    });
  }

 private:
  Run run_at(int64_t first) const {
    const int64_t within = first % inner_, position = first / inner_ % length_;
    const int64_t block =
        position / block_ + (is_blocked_ ? first / inner_ / length_ * blocks_ : 0);
    if (inner_ > 1) {
      return {first, inner_ - within, is_blocked_ ? block * inner_ + within : block, is_blocked_};
    }
    if (block_ == 1) return {first, length_ - position, block, 1};
    return {first, std::min(block_ - position % block_, length_ - position), block, 0};
  }

  int64_t size_, length_, block_, inner_ = 1, blocks_ = 1;
  bool is_blocked_ = false;
};

template <typename T>
T to_quantized(float steps, int32_t zero) {
  using Limits = std::numeric_limits<T>;
  return T(std::fmin(std::fmax(std::nearbyint(steps) + float(zero), float(Limits::min())),
                     float(Limits::max())));
}

// Inputs: x, the scale, and an optional zero point.
class Conversion : public Step {
 public:
  explicit Conversion(const Attributes& attributes)
      : axis_(attributes.integer("axis", 1)),
        block_(attributes.integer("block_size", 0)),
        to_(ElementType(attributes.integer("to"))) {}

  void run(Call& call) const override {
    const Slot &scale = call.input(1), *zero = call.optional_input(2);
    const Slot& x = scale.size == 1 ? call.input_in_any_layout(0) : call.input(0);
    const Granularity granularity(x, scale, zero, axis_, block_);
    Slot& y = call.output(0, to_, x.shape, x.layout);
    const float* scales = scale.data<float>();
    if (to_ == ElementType::Float32) {
      dispatch(kQuantizedTypes + Types<int32_t>(), x.type, [&]<typename T>(T) {
        const T *from = x.data<T>(), *zeros = zero ? zero->data<T>() : nullptr;
        float* to = y.data<float>();
        granularity.for_each_run(call.threads(), [&](const Run& run) {
          dequantize(from + run.first, scales, zeros, run, to + run.first);
        });
      });
    } else {
      dispatch(kQuantizedTypes, to_, [&]<typename T>(T) {
        const float* from = x.data<float>();
        const T* zeros = zero ? zero->data<T>() : nullptr;
        T* to = y.data<T>();
        granularity.for_each_run(call.threads(), [&](const Run& run) {
          quantize(from + run.first, scales, zeros, run, to + run.first);
        });
      });
    }
  }

 private:
  template <typename T>
  static void quantize(const float* x, const float* scales, const T* zeros, Run run, T* y) {
    int64_t at = run.parameter;
    if (sizeof(T) == 1 && run.step == 0) {
      return quantization_kernels().quantize(x, scales[at], zeros ? zeros[at] : 0,
                                             std::is_signed_v<T>, reinterpret_cast<uint8_t*>(y),
                                             run.count);
    }
    for (int64_t i = 0; i < run.count; ++i, at += run.step) {
      y[i] = to_quantized<T>(x[i] / scales[at], zeros ? zeros[at] : 0);
    }
  }

  template <typename T>
  static void dequantize(const T* x, const float* scales, const T* zeros, Run run, float* y) {
    int64_t at = run.parameter;
    if (sizeof(T) == 1 && run.step == 0) {
      return quantization_kernels().dequantize(reinterpret_cast<const uint8_t*>(x),
                                               std::is_signed_v<T>, scales[at],
                                               zeros ? zeros[at] : 0, y, run.count);
    }
    for (int64_t i = 0; i < run.count; ++i, at += run.step) {
      y[i] = float(int64_t{x[i]} - (zeros ? zeros[at] : 0)) * scales[at];
    }
  }

  int64_t axis_, block_;
  ElementType to_;
};

void dynamic_quantize(Call& call) {
  const Slot& x = call.input_in_any_layout(0);
  const float* from = x.data<float>();
  const QuantizationKernels& kernels = quantization_kernels();
  const int workers = thread_count(call.threads());
  Range* ranges = call.scratch<Range>(workers);
  std::fill_n(ranges, workers, Range{});
  parallel_for(call.threads(), x.size, kCheapGrain, [&](int64_t begin, int64_t end, int slot) {
    ranges[slot] = kernels.widen_range(ranges[slot], from + begin, end - begin);
  });
  Range range;
  for (const Range& part : std::span(ranges, workers)) {
    range = {std::min(range.low, part.low), std::max(range.high, part.high),
             range.has_nan || part.has_nan};
  }
  const DynamicParameters parameters(range);
  const float scale = parameters.scale;
  const uint8_t zero = parameters.zero;

  uint8_t* to = call.output(0, ElementType::UInt8, x.shape, x.layout).data<uint8_t>();
  parallel_for(call.threads(), x.size, kCheapGrain, [&](int64_t begin, int64_t end) {
    kernels.quantize(from + begin, scale, zero, false, to + begin, end - begin);
  });
  *call.output(1, ElementType::Float32, {}).data<float>() = scale;
  *call.output(2, ElementType::UInt8, {}).data<uint8_t>() = zero;
}

const Registration kQuantize("QuantizeLinear", make<Conversion>);
const Registration kDequantize("DequantizeLinear", make<Conversion>);
const Registration kDynamicQuantize("DynamicQuantizeLinear", dynamic_quantize);

}  // namespace
}  // namespace ortcore::cpu

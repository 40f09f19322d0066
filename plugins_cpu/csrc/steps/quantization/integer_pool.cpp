// AveragePool and GlobalAveragePool of 8-bit quantised values, channels-last. The sums are exact.
#include <algorithm>

#include "kernels/quantization.h"
#include "parallel/parallel_for.h"
#include "steps/convolution/window.h"
#include "steps/normalization/channel_sums.h"
#include "steps/quantization/integer_operands.h"

namespace ortcore::cpu {
namespace {

enum Input { kX, kXScale, kXZero, kYScale, kYZero };

// The channels that are summed at a time.
constexpr int64_t kBlock = 256;

class IntegerAveragePool final : public Step {
 public:
  explicit IntegerAveragePool(const Attributes& attributes)
      : settings_(attributes, WindowSettings::Use::Pool),
        global_(attributes.flag("global")),
        count_padding_(attributes.flag("count_include_pad")),
        to_(ElementType(attributes.integer("to"))) {}

  void run(Call& call) const override {
    require_channels(call.input_in_any_layout(kX));
    const Slot& x = call.input(kX, Layout::ChannelsLast);
    Window window;
    for (int64_t size : x.shape.from(2)) window.push_back({.input = size, .kernel = size});
    if (!global_) window = settings_.sliding(x.shape, settings_.kernel_shape());
    const int64_t channels = x.shape[1], plane = product(x.shape.from(2));
    Slot& y = call.output(0, to_, output_shape(x.shape[0], channels, window), Layout::ChannelsLast);
    if (y.size == 0) return;
    const uint8_t flip = flip_to(ElementType::UInt8, x.type);
    const float scale = call.input(kXScale).scalar<float>();
    const int64_t zero =
        zero_points(call, call.optional_input(kXZero), ElementType::UInt8, x.type).at(0, 0);
    IntegerGemm result;
    set_result(result, to_, &call.input(kYScale), call.optional_input(kYZero));

    const QuantizationKernels& kernels = quantization_kernels();
    const int64_t pixels = product(y.shape.from(2)), blocks = (channels + kBlock - 1) / kBlock;
    parallel_for(call.threads(), y.size / channels * blocks, global_ ? 1 : 16,
                 [&](int64_t task, int64_t end) {
                   for (; task < end; ++task) {
                     const int64_t pixel = task / blocks, left = task % blocks * kBlock;
                     const int64_t width = std::min(kBlock, channels - left);
                     const uint8_t* image = bytes_of(x) + pixel / pixels * plane * channels + left;
                     int64_t sums[kBlock], taps = 0;
                     std::fill_n(sums, width, 0);
                     for_each_tap(window, false, pixel % pixels, [&](int64_t source, int64_t) {
                       kernels.accumulate(image + source * channels, flip, sums, width);
                       ++taps;
                     });
                     const float factor = float(scale / divisor(window, pixel % pixels, taps));
                     float means[kBlock];
                     for (int64_t i = 0; i < width; ++i)
                       means[i] = float(sums[i] - taps * zero) * factor;
                     kernels.quantize(
                         means, result.y_scale, result.y_zero, to_ == ElementType::Int8,
                         reinterpret_cast<uint8_t*>(y.bytes) + pixel * channels + left, width);
                   }
                 });
  }

 private:
  double divisor(const Window& window, int64_t pixel, int64_t taps) const {
    if (global_) return double(taps);
    double count = count_padding_ ? 1 : double(taps);
    for (size_t n = window.size(); count_padding_ && n-- > 0; pixel /= window[n].output) {
      count *= double(window[n].padded_tap_count(pixel % window[n].output));
    }
    return std::max(count, 1.0);
  }

  WindowSettings settings_;
  bool global_, count_padding_;
  ElementType to_;
};

const Registration kIntegerAveragePool("IntegerAveragePool", make<IntegerAveragePool>);

}  // namespace
}  // namespace ortcore::cpu

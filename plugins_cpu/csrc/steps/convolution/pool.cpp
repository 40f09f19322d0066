// MaxPool, AveragePool, LpPool and their global forms.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/quantization.h"
#include "parallel/parallel_for.h"
#include "parallel/stopping.h"
#include "steps/convolution/window.h"
#include "steps/normalization/channel_sums.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kGrain = 256;

// The paths for any rank and type: calls compute(output index, start of its plane, its pixel).
template <typename Compute>
void for_each_output(Call& call, const Slot& x, const Slot& y, Compute compute) {
  const int64_t plane = product(x.shape.from(2)), pixels = product(y.shape.from(2));
  parallel_for(call.threads(), y.size, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) compute(i, i / pixels * plane, i % pixels);
  });
}

int64_t column_major(const Window& window, int64_t row_major) {
  int64_t position = 0;
  for (size_t n = window.size(); n-- > 0; row_major /= window[n].input) {
    position = position * window[n].input + row_major % window[n].input;
  }
  return position;
}

class Pool final : public Step {
 public:
  explicit Pool(const Attributes& attributes)
      : settings_(attributes, WindowSettings::Use::Pool),
        kind_(Kind(attributes.choice("kind", {"Max", "Average", "Lp"}))),
        global_(attributes.flag("global")),
        count_padding_(attributes.flag("count_include_pad")),
        column_major_(attributes.flag("storage_order")),
        p_(attributes.real("p", 2)) {
    if (!(p_ > 0)) refuse("p is ", p_, " where a positive number was expected");
  }

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    require_channels(x);
    const Window window =
        global_ ? whole_plane(x) : settings_.sliding(x.shape, settings_.kernel_shape());
    const Shape shape = output_shape(x.shape[0], x.shape[1], window);
    if (global_ && kind_ == Kind::Average) return average_planes(call, x, shape);
    const bool is_fast = x.type == ElementType::Float32 && kind_ != Kind::Lp && x.size &&
                         window.size() <= 3 && !call.has_output(1);
    if (is_fast) return pool_float32(call, window, shape);
    const bool is_bytes = x.type == ElementType::UInt8 || x.type == ElementType::Int8;
    if (is_bytes && kind_ == Kind::Max && !call.has_output(1))
      return pool_bytes(call, window, shape);
    kind_ == Kind::Max ? find_maxima(call, window, shape) : sum_windows(call, window, shape);
  }

 private:
  enum class Kind { Max, Average, Lp };

  static Window whole_plane(const Slot& x) {
    Window window;
    for (int64_t size : x.shape.from(2)) window.push_back({.input = size, .kernel = size});
    return window;
  }

  static void average_planes(Call& call, const Slot& x, const Shape& shape) {
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      const double* sums = channel_sums<T>(call, x);
      const double count = product(x.shape.from(2));
      Slot& y = call.output(0, x.type, shape, x.layout);
      std::transform(sums, sums + y.size, y.data<T>(), [=](double sum) { return T(sum / count); });
    });
  }

  void pool_float32(Call& call, const Window& window, const Shape& shape) const {
    const Slot& x = call.input(0, Layout::ChannelsLast);
    Slot& y = call.output(0, x.type, shape, Layout::ChannelsLast);
    if (y.size == 0) return;
    const Pooling average = count_padding_ ? Pooling::AverageWithPadding : Pooling::Average;
    pool(kind_ == Kind::Max ? Pooling::Maximum : average, shape[0], volume_of(window), shape[1],
         x.data<float>(), y.data<float>(), call.threads());
  }

  // Each line of outputs first takes the maxima of whole lines of inputs, and then slides along
  // them.
  static void pool_bytes(Call& call, const Window& window, const Shape& shape) {
    const Slot& x = call.input(0, Layout::ChannelsLast);
    Slot& y = call.output(0, x.type, shape, Layout::ChannelsLast);
    if (y.size == 0) return;
    const WindowAxis last = window.back();
    Window outer;
    for (size_t n = 0; n + 1 < window.size(); ++n) outer.push_back(window[n]);
    const int64_t channels = shape[1], plane = product(x.shape.from(2)) * channels;
    const int64_t lines = product(shape.from(2)) / last.output, line_bytes = last.input * channels;
    const bool is_signed = x.type == ElementType::Int8;
    const auto keep_larger = quantization_kernels().keep_larger;
    uint8_t* scratch = call.scratch<uint8_t>(line_bytes * thread_count(call.threads()));
    const int64_t grain = 1 + 64 * kGrain / (line_bytes + 1);
    parallel_for(call.threads(), shape[0] * lines, grain, [&](int64_t i, int64_t end, int slot) {
      for (uint8_t* maxima = scratch + slot * line_bytes; i < end; ++i) {
        const auto* image = reinterpret_cast<const uint8_t*>(x.bytes) + i / lines * plane;
        std::fill_n(maxima, line_bytes, is_signed ? 128 : 0);
        for_each_tap(outer, false, i % lines, [&](int64_t source, int64_t) {
          keep_larger(image + source * line_bytes, is_signed, maxima, line_bytes);
        });
        auto* best = reinterpret_cast<uint8_t*>(y.bytes) + i * last.output * channels;
        std::fill_n(best, last.output * channels, is_signed ? 128 : 0);
        for (int64_t pixel = 0; pixel < last.output; ++pixel, best += channels) {
          if (pixel % kGrain == kGrain - 1) check_stop();
          const Interval taps = last.taps(pixel);
          for (int64_t j = taps.begin; j < taps.end; ++j) {
            keep_larger(maxima + last.source(pixel, j) * channels, is_signed, best, channels);
          }
        }
      }
    });
  }

  void find_maxima(Call& call, const Window& window, const Shape& shape) const {
    const Slot& input = call.input(0);
    Slot& output = call.output(0, input.type, shape);
    int64_t* indices =
        call.has_output(1) ? call.output(1, ElementType::Int64, shape).data<int64_t>() : nullptr;
    dispatch(kFloats + Types<int8_t, uint8_t>(), input.type, [&]<typename T>(T) {
      using Limits = std::numeric_limits<T>;
      const T* x = input.data<T>();
      T* y = output.data<T>();
      for_each_output(call, input, output, [&](int64_t i, int64_t plane, int64_t pixel) {
        T best = Limits::has_infinity ? -Limits::infinity() : Limits::min();
        int64_t found = -1;
        for_each_tap(window, false, pixel, [&](int64_t source, int64_t) {
          const T value = x[plane + source];
          if (found < 0 || value > best || value != value) best = value, found = source;
        });
        y[i] = best;
        if (!indices) return;
        indices[i] = found < 0 ? -1 : plane + (column_major_ ? column_major(window, found) : found);
      });
    });
  }

  void sum_windows(Call& call, const Window& window, const Shape& shape) const {
    const Slot& input = call.input(0);
    Slot& output = call.output(0, input.type, shape);
    dispatch(kFloats, input.type, [&]<typename T>(T) {
      const T* x = input.data<T>();
      T* y = output.data<T>();
      for_each_output(call, input, output, [&](int64_t i, int64_t plane, int64_t pixel) {
        double sum = 0, count = 0;
        for_each_tap(window, false, pixel, [&](int64_t source, int64_t) {
          sum += term(x[plane + source]);
          ++count;
        });
        if (count_padding_) {
          count = 1;
          for (size_t n = window.size(); n-- > 0; pixel /= window[n].output) {
            count *= window[n].padded_tap_count(pixel % window[n].output);
          }
        }
        y[i] = T(kind_ == Kind::Lp ? std::pow(sum, 1 / p_) : sum / std::max(count, 1.0));
      });
    });
  }

  double term(double value) const {
    if (kind_ != Kind::Lp) return value;
    return p_ == 2 ? value * value : std::pow(std::abs(value), p_);
  }

  WindowSettings settings_;
  Kind kind_;
  bool global_, count_padding_, column_major_;
  double p_;
};

const Registration kPool("Pool", make<Pool>);

}  // namespace
}  // namespace ortcore::cpu

// Resize, in its input's layout. Input 4 is the extrapolation value, as one element of x's type.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "engine/strided.h"
#include "kernels/channels.h"
#include "parallel/parallel_for.h"
#include "steps/image/resize_axis.h"

namespace ortcore::cpu {
namespace {

using Axes = std::vector<ResizeAxis>;

// Below this many contiguous elements, a scalar loop beats a call to a vector kernel.
constexpr int64_t kShortestVectorRun = 8;

// x is [outer, axis.input, inner], and y is [outer, axis.output, inner].
template <typename T>
void interpolate_axis(const T* x, T* y, int64_t outer, const ResizeAxis& axis, int64_t inner,
                      Stencil stencil, int threads) {
  const std::vector<T> all_weights(stencil.weights.begin(), stencil.weights.end());
  for (int64_t& source : stencil.sources) source *= inner;
  const int64_t taps = stencil.taps;
  const auto blend = channel_kernels().blend;
  const int64_t grain = grain_for(inner * sizeof(T));
  parallel_for(threads, outer * axis.output, grain, [&](int64_t row, int64_t end) {
    const T* block = x + row / axis.output * axis.input * inner;
    for (int64_t index = row % axis.output; row < end; ++row, ++index) {
      if (index == axis.output) index = 0, block += axis.input * inner;
      const int64_t* sources = stencil.sources.data() + index * taps;
      const T* weights = all_weights.data() + index * taps;
      if constexpr (std::is_same_v<T, float>) {
        if (inner >= kShortestVectorRun) {
          blend(block, sources, weights, taps, y + row * inner, inner);
          continue;
        }
      }
      for (int64_t i = 0; i < inner; ++i) {
        T sum = weights[0] * block[sources[0] + i] + weights[1] * block[sources[1] + i];
        for (int64_t tap = 2; tap < taps; ++tap) sum += weights[tap] * block[sources[tap] + i];
        y[row * inner + i] = sum;
      }
    }
  });
}

class Resize final : public Step {
 public:
  explicit Resize(const Attributes& attributes) : settings_(attributes) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    Axes axes = settings_.axes(call, x.shape);
    if (std::ranges::all_of(axes, &ResizeAxis::is_identity)) return call.pass(0, x);
    Shape shape;
    for (const ResizeAxis& axis : axes) shape.push_back(axis.output);
    Slot& y = call.output(0, x.type, shape, x.layout);
    if (y.size == 0) return;
    if (x.layout == Layout::ChannelsLast && axes.size() > 2) {
      std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    }
    if (settings_.is_nearest()) {
      gather(x, y, axes, call.threads());
    } else {
      dispatch(kFloats, x.type,
               [&]<typename T>(T) { interpolate(call, x.data<T>(), y.data<T>(), axes); });
    }
    if (settings_.crops()) extrapolate(y, axes, call.input(4));
  }

 private:
  // The axes after the last that changes make one chunk, which is copied whole.
  void gather(const Slot& x, Slot& y, Axes axes, int threads) const {
    int64_t chunk = x.width();
    for (; axes.back().is_identity(); axes.pop_back()) chunk *= axes.back().input;
    std::vector<std::vector<int64_t>> offsets(axes.size());
    for (int64_t n = axes.size() - 1, stride = chunk; n >= 0; stride *= axes[n--].input) {
      offsets[n].resize(axes[n].output);
      for (int64_t i = 0; i < axes[n].output; ++i) {
        offsets[n][i] = settings_.nearest(axes[n], i) * stride;
      }
    }
    const int64_t length = axes.back().output;
    parallel_for(threads, y.nbytes() / chunk, grain_for(chunk), [&](int64_t begin, int64_t end) {
      for (int64_t count; begin < end; begin += count) {
        const std::byte* from = x.bytes;
        for (int64_t n = axes.size() - 2, row = begin / length; n >= 0; row /= axes[n--].output) {
          from += offsets[n][row % axes[n].output];
        }
        count = std::min(end - begin, length - begin % length);
        const int64_t* sources = offsets.back().data() + begin % length;
        const auto copy = [=, to = y.bytes + begin * chunk](auto nbytes) {
          for (int64_t i = 0; i < count; ++i)
            std::memcpy(to + i * nbytes, from + sources[i], nbytes);
        };
        chunk == 4 ? copy(std::integral_constant<int64_t, 4>()) : copy(chunk);
      }
    });
  }

  // Resizes one axis at a time. Shrinking axes go first, so that no intermediate is larger than
  // both the input and the output, and inner axes are resized while the tensor is smallest.
  template <typename T>
  void interpolate(Call& call, const T* x, T* y, const Axes& axes) const {
    Shape shape, order;
    for (const ResizeAxis& axis : axes) shape.push_back(axis.input);
    for (size_t n = 0; n < axes.size(); ++n) {
      if (axes[n].output < axes[n].input) order.push_back(n);
    }
    for (size_t n = axes.size(); n-- > 0;) {
      if (axes[n].output >= axes[n].input && !axes[n].is_identity()) order.push_back(n);
    }
    for (int64_t n : order) {
      shape[n] = axes[n].output;
      T* result = n == order.back() ? y : call.scratch<T>(product(shape));
      interpolate_axis(x, result, product(shape.first(n)), axes[n], product(shape.from(n + 1)),
                       settings_.stencil(axes[n]), call.threads());
      x = result;
    }
  }

  void extrapolate(Slot& y, const Axes& axes, const Slot& value) const {
    value.require(y.type);
    value.require_one_element();
    int64_t inner = y.size;
    for (const ResizeAxis& axis : axes) {
      inner /= axis.output;
      const int64_t period = axis.output * inner;
      for (int64_t index = 0; index < axis.output; ++index) {
        if (!settings_.is_outside(axis, index)) continue;
        copy_strided(y.bytes + index * inner * y.width(), Shape{period, 1}, value.bytes,
                     Shape{0, 0}, y.width(), Shape{y.size / period, inner}, 1);
      }
    }
  }

  ResizeSettings settings_;
};

const Registration kResize("Resize", make<Resize>);

}  // namespace
}  // namespace ortcore::cpu

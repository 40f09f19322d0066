// The attributes that convolutions and pools share, and the geometry that they give an input.
#pragma once

#include "engine/step.h"
#include "math/convolution.h"

namespace ortcore::cpu {

using Window = SmallVector<WindowAxis>;

class WindowSettings {
 public:
  enum class Use { Convolution, Pool };

  explicit WindowSettings(const Attributes& attributes, Use use = Use::Convolution);

  // Empty if the attribute was left out.
  Dimensions kernel_shape() const { return kernel_shape_; }

  // `x` is the input's whole shape. Both check every attribute against it.
  Window sliding(const Shape& x, Dimensions kernel) const;
  Window transposed(const Shape& x, Dimensions kernel) const;

 private:
  enum class Padding { Explicit, Valid, SameUpper, SameLower };

  Window unfitted(const Shape& x, Dimensions kernel) const;
  bool is_same() const { return padding_ == Padding::SameUpper || padding_ == Padding::SameLower; }
  void share_padding(WindowAxis& axis, int64_t total) const;

  Padding padding_;
  bool is_pool_, ceil_mode_;
  std::vector<int64_t> kernel_shape_, strides_, dilations_, pads_, output_padding_, output_shape_;
};

Shape output_shape(int64_t batch, int64_t channels, const Window& window);

// For a window of at most three axes.
Volume volume_of(const Window& window);

// For the paths that take any rank and type. Calls visit(source, tap) for each input that adds to
// output number `index` of a plane, with the row-major positions of that input and of its tap.
template <typename Visit>
void for_each_tap(const Window& window, bool transposed, int64_t index, Visit&& visit) {
  Shape position(window.size(), 0);
  for (size_t n = window.size(); n-- > 0; index /= window[n].output) {
    position[n] = index % window[n].output;
  }
  const auto walk = [&](auto& next, size_t n, int64_t source, int64_t tap) -> void {
    if (n == window.size()) return visit(source, tap);
    const WindowAxis& axis = window[n];
    const Interval taps = transposed ? Interval{0, axis.kernel} : axis.taps(position[n]);
    for (int64_t j = taps.begin; j < taps.end; ++j) {
      int64_t from =
          transposed ? position[n] + axis.before - j * axis.dilation : axis.source(position[n], j);
      if (transposed) {
        if (from < 0 || from % axis.stride || from / axis.stride >= axis.input) continue;
        from /= axis.stride;
      }
      // A pool's tap index may overflow, because its kernel can be huge, but pools do not use it.
      next(next, n + 1, source * axis.input + from, uint64_t(tap) * axis.kernel + j);
    }
  };
  walk(walk, 0, 0, 0);
}

}  // namespace ortcore::cpu

#include "steps/convolution/window.h"

#include <algorithm>

namespace ortcore::cpu {
namespace {

// With no setting above this, no position in a window overflows.
constexpr int64_t kLargestSetting = INT32_MAX;
constexpr int64_t kLargestSize = int64_t{1} << 60;

void check_list(const char* name, Dimensions values, size_t count, int64_t least) {
  if (values.empty()) return;
  const auto [low, high] = std::ranges::minmax(values);
  if (values.size() != count || low < least || high > kLargestSetting) {
    refuse(name, " is ", values, " where ", count, " numbers from ", least, " to ", kLargestSetting,
           " were expected");
  }
}

int64_t span_of(const WindowAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

}  // namespace

WindowSettings::WindowSettings(const Attributes& attributes, Use use)
    : padding_(Padding::Explicit),
      is_pool_(use == Use::Pool),
      ceil_mode_(attributes.flag("ceil_mode")),
      kernel_shape_(attributes.integers("kernel_shape")),
      strides_(attributes.integers("strides")),
      dilations_(attributes.integers("dilations")),
      pads_(attributes.integers("pads")),
      output_padding_(attributes.integers("output_padding")),
      output_shape_(attributes.integers("output_shape")) {
  if (attributes.has("auto_pad") && !attributes.text("auto_pad").empty()) {
    padding_ =
        Padding(attributes.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
  }
}

Window WindowSettings::unfitted(const Shape& x, Dimensions kernel) const {
  const size_t rank = kernel.size();
  if (rank == 0 || x.size() != rank + 2) {
    refuse("a kernel of shape ", kernel, " does not suit an input of rank ", x.size());
  }
  if (!kernel_shape_.empty() && !std::ranges::equal(kernel_shape_, kernel)) {
    refuse("kernel_shape is ", Dimensions(kernel_shape_), ", but the weight's is ", kernel);
  }
  check_list("the kernel's shape", kernel, rank, 1);
  check_list("strides", strides_, rank, 1);
  check_list("dilations", dilations_, rank, 1);
  check_list("pads", pads_, 2 * rank, 0);
  check_list("output_padding", output_padding_, rank, 0);
  Window window;
  for (size_t n = 0; n < rank; ++n) {
    WindowAxis axis = {.input = x[n + 2], .kernel = kernel[n]};
    if (!strides_.empty()) axis.stride = strides_[n];
    if (!dilations_.empty()) axis.dilation = dilations_[n];
    if (!pads_.empty() && padding_ == Padding::Explicit) {
      axis.before = pads_[n];
      axis.after = pads_[n + rank];
    }
    if (axis.input > kLargestSize || span_of(axis) > kLargestSize) {
      refuse("axis ", n + 2, " or its window is too long");
    }
    window.push_back(axis);
  }
  return window;
}

void WindowSettings::share_padding(WindowAxis& axis, int64_t total) const {
  axis.before = (std::max<int64_t>(total, 0) + (padding_ != Padding::SameUpper)) / 2;
  axis.after = total - axis.before;
}

Window WindowSettings::sliding(const Shape& x, Dimensions kernel) const {
  Window window = unfitted(x, kernel);
  for (WindowAxis& axis : window) {
    const int64_t span = span_of(axis);
    if (is_same()) {
      axis.output = divide_rounding_up(axis.input, axis.stride);
      share_padding(axis,
                    std::max<int64_t>((axis.output - 1) * axis.stride + span - axis.input, 0));
      continue;
    }
    const int64_t padded = axis.before + axis.input + axis.after;
    const int64_t room = padded - span;
    if (room >= 0) {
      axis.output = (room + (ceil_mode_ ? axis.stride - 1 : 0)) / axis.stride + 1;
    } else if (is_pool_ && (axis.input > 0 || ceil_mode_)) {
      // Rounding toward zero, as onnxruntime does, keeps a window that overhangs by under a stride.
      axis.output = room / axis.stride + 1;
    } else {
      axis.output = -1;
    }
    if (axis.output < 0 && axis.input > 0) {
      refuse("a window of ", span, " does not fit in axis ", &axis - window.begin() + 2,
             ", whose size with padding is ", padded);
    }
    axis.output = std::max<int64_t>(axis.output, 0);
    if (ceil_mode_ && axis.output && (axis.output - 1) * axis.stride >= axis.before + axis.input) {
      --axis.output;  // No window may start in the padding at the end.
    }
  }
  return window;
}

Window WindowSettings::transposed(const Shape& x, Dimensions kernel) const {
  Window window = unfitted(x, kernel);
  const size_t rank = window.size();
  Dimensions wanted = output_shape_;
  if (wanted.size() == rank + 2) wanted = wanted.last(rank);
  check_list("output_shape", wanted, rank, 0);
  for (size_t n = 0; n < rank; ++n) {
    WindowAxis& axis = window[n];
    const int64_t stretched = checked_multiply(axis.input, axis.stride);
    const int64_t extra = output_padding_.empty() ? 0 : output_padding_[n];
    const int64_t full = checked_add(stretched, span_of(axis) + extra - axis.stride);
    if (!wanted.empty()) {
      share_padding(axis, full - wanted[n]);
    } else if (is_same()) {
      share_padding(axis, std::max<int64_t>(full - stretched, 0));
    }
    axis.output = full - axis.before - axis.after;
    if (axis.output < 0 && axis.input > 0) {
      refuse("the pads of axis ", n + 2, " are more than its ", full, " outputs");
    }
    axis.output = std::max<int64_t>(axis.output, 0);
  }
  return window;
}

Shape output_shape(int64_t batch, int64_t channels, const Window& window) {
  Shape shape{batch, channels};
  for (const WindowAxis& axis : window) shape.push_back(axis.output);
  return shape;
}

Volume volume_of(const Window& window) {
  Volume volume;
  std::ranges::copy(window, volume.end() - window.size());
  return volume;
}

}  // namespace ortcore::cpu

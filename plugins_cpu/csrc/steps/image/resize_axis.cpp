#include "steps/image/resize_axis.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ortcore::cpu {
namespace {

constexpr double kExactInSingle = 1 << 24;

// A float32 scale such as 0.7 stands for a number that it cannot hold exactly. Rounding the result,
// as exporters do, makes 10 x 0.7 equal 7 and not slightly less.
double as_single(double value) { return std::abs(value) < kExactInSingle ? float(value) : value; }

int64_t checked_size(double size) {
  if (!(size < 0x1p56)) refuse("an axis would have ", size, " elements");
  return int64_t(size);
}

}  // namespace

ResizeSettings::ResizeSettings(const Attributes& attributes)
    : mode_(Mode(attributes.choice("mode", {"nearest", "linear", "cubic"}))),
      transform_(Transform(attributes.choice(
          "coordinate_transformation_mode",
          {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
           "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}))),
      rounding_(Rounding(attributes.choice(
          "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}))),
      policy_(Policy(
          attributes.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"}))),
      antialias_(attributes.flag("antialias")),
      exclude_outside_(attributes.flag("exclude_outside")),
      cubic_(attributes.real("cubic_coeff_a")),
      axes_(attributes.integers("axes")) {}

std::vector<ResizeAxis> ResizeSettings::axes(Call& call, const Shape& shape) const {
  std::vector<ResizeAxis> axes;
  for (int64_t size : shape) axes.push_back({size, size});
  Shape chosen = checked_axes(axes_, shape.size());
  while (axes_.empty() && chosen.size() < shape.size()) chosen.push_back(chosen.size());
  const int64_t count = chosen.size();

  const auto size_of = [&](size_t index) {
    return call.has_input(index) ? call.input(index).size : 0;
  };
  if (size_of(2) + size_of(3) != count || (size_of(2) && size_of(3))) {
    refuse("there are ", size_of(2), " scales and ", size_of(3), " sizes, where ", count,
           " of just one were expected");
  }
  if (size_of(3)) fit_sizes(axes, chosen, call.input(3).integers());
  for (int64_t n = 0; n < size_of(2); ++n) {
    ResizeAxis& axis = axes[chosen[n]];
    axis.numerator = call.input(2).data<float>()[n];
    if (!(axis.numerator > 0)) refuse("a scale is ", axis.numerator, ", and not positive");
    axis.is_single = true;
    axis.output = checked_size(as_single(axis.input * axis.numerator));
  }
  if (crops()) {
    if (size_of(1) != 2 * count) refuse("roi has ", size_of(1), " elements, and not ", 2 * count);
    for (int64_t n = 0; n < count; ++n) {
      axes[chosen[n]].start = call.input(1).data<double>()[n];
      axes[chosen[n]].end = call.input(1).data<double>()[count + n];
    }
  }
  return axes;
}

void ResizeSettings::fit_sizes(std::vector<ResizeAxis>& axes, const Shape& chosen,
                               const Shape& sizes) const {
  const ResizeAxis* limiting = nullptr;
  for (size_t n = 0; n < chosen.size(); ++n) {
    ResizeAxis& axis = axes[chosen[n]];
    if (sizes[n] < 0 || (sizes[n] > 0 && axis.input == 0)) {
      refuse("an axis of ", axis.input, " elements cannot be resized to ", sizes[n]);
    }
    if (axis.input == 0) continue;
    axis = {axis.input, sizes[n], double(sizes[n]), double(axis.input)};
    if (!limiting || (axis.scale() < limiting->scale()) == (policy_ == Policy::NotLarger)) {
      limiting = &axis;
    }
  }
  if (policy_ == Policy::Stretch || !limiting) return;
  const double numerator = limiting->numerator, denominator = limiting->denominator;
  for (int64_t n : chosen) {
    const int64_t input = axes[n].input;
    axes[n] = {input, checked_size(input * numerator / denominator + 0.5), numerator, denominator};
  }
}

double ResizeSettings::coordinate(const ResizeAxis& axis, int64_t index) const {
  const auto unscaled = [&](double position, double offset = 0) {
    const double exact = offset + position * axis.denominator / axis.numerator;
    return axis.is_single && is_nearest() ? as_single(exact) : exact;
  };
  const double last = axis.input - 1;
  switch (transform_) {
    case Transform::Symmetric:
      return unscaled(index + 0.5 - axis.output / 2.0, axis.input / 2.0) - 0.5;
    case Transform::PyTorch:
      if (axis.output == 1) return 0;
      [[fallthrough]];
    case Transform::HalfPixel:
      return unscaled(index + 0.5) - 0.5;
    case Transform::AlignCorners:
      return axis.output == 1 ? 0 : index * last / (axis.output - 1);
    case Transform::Asymmetric:
      return unscaled(index);
    case Transform::TensorFlow:  // It would shift an axis that is not resized.
      return axis.is_identity() ? index : unscaled(index + 0.5);
    case Transform::CropAndResize:
      break;
  }
  if (axis.output == 1) return (axis.start + axis.end) / 2 * last;
  return std::lerp(axis.start * last, axis.end * last, double(index) / (axis.output - 1));
}

bool ResizeSettings::is_outside(const ResizeAxis& axis, int64_t index) const {
  if (!crops()) return false;
  const double position = coordinate(axis, index);
  return !(position >= 0 && position <= axis.input - 1);
}

int64_t ResizeSettings::nearest(const ResizeAxis& axis, int64_t index) const {
  const double position = coordinate(axis, index);
  const double rounded = rounding_ == Rounding::HalfDown ? std::ceil(position - 0.5)
                         : rounding_ == Rounding::HalfUp ? std::floor(position + 0.5)
                         : rounding_ == Rounding::Down   ? std::floor(position)
                                                         : std::ceil(position);
  return rounded > 0 ? std::min(int64_t(std::min(rounded, 0x1p60)), axis.input - 1) : 0;
}

double ResizeSettings::filter(double distance) const {
  const double x = std::abs(distance), a = cubic_;
  if (mode_ == Mode::Linear) return std::max(1 - x, 0.0);
  if (x <= 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

Stencil ResizeSettings::stencil(const ResizeAxis& axis) const {
  // Antialiasing stretches the filter to the spacing of the outputs.
  const double squeeze = antialias_ ? std::min(axis.scale(), 1.0) : 1;
  const int64_t reach = checked_size(std::ceil((mode_ == Mode::Linear ? 1 : 2) / squeeze));
  Stencil stencil = {2 * reach, {}, {}};
  stencil.sources.resize(checked_multiply(axis.output, stencil.taps));
  stencil.weights.resize(stencil.sources.size());
  for (int64_t index = 0; index < axis.output; ++index) {
    const double position = is_outside(axis, index) ? 0 : coordinate(axis, index);
    const int64_t first = int64_t(std::floor(position)) - reach + 1;
    double* weights = &stencil.weights[index * stencil.taps];
    for (int64_t tap = 0; tap < stencil.taps; ++tap) {
      const int64_t source = std::clamp<int64_t>(first + tap, 0, axis.input - 1);
      const bool excluded = exclude_outside_ && source != first + tap;
      stencil.sources[index * stencil.taps + tap] = source;
      weights[tap] = excluded ? 0 : filter((first + tap - position) * squeeze);
    }
    const double total = std::accumulate(weights, weights + stencil.taps, 0.0);
    for (int64_t tap = 0; tap < stencil.taps; ++tap) weights[tap] /= total;
  }
  return stencil;
}

}  // namespace ortcore::cpu

// Resize's attributes, and the input positions that each output reads along one axis.
#pragma once

#include <vector>

#include "engine/step.h"

namespace ortcore::cpu {

struct ResizeAxis {
  int64_t input, output;
  // The scale is `numerator / denominator`. Keeping both makes coordinates exact when sizes are
  // given.
  double numerator = 1, denominator = 1;
  bool is_single = false;  // Whether the scale was given as a float32.
  double start = 0, end = 1;

  double scale() const { return numerator / denominator; }
  bool is_identity() const {
    return input == output && numerator == denominator && start == 0 && end == 1;
  }
};

// Each output is a weighted sum of `taps` inputs.
struct Stencil {
  int64_t taps;
  std::vector<int64_t> sources;
  std::vector<double> weights;
};

class ResizeSettings {
 public:
  explicit ResizeSettings(const Attributes& attributes);

  bool is_nearest() const { return mode_ == Mode::Nearest; }
  bool crops() const { return transform_ == Transform::CropAndResize; }

  // One for each axis of input 0, from the step's other inputs.
  std::vector<ResizeAxis> axes(Call& call, const Shape& shape) const;

  // Whether an output takes the extrapolation value.
  bool is_outside(const ResizeAxis& axis, int64_t index) const;
  int64_t nearest(const ResizeAxis& axis, int64_t index) const;
  Stencil stencil(const ResizeAxis& axis) const;

 private:
  enum class Mode { Nearest, Linear, Cubic };
  enum class Transform {
    HalfPixel,
    Symmetric,
    PyTorch,
    AlignCorners,
    Asymmetric,
    TensorFlow,
    CropAndResize
  };
  enum class Rounding { HalfDown, HalfUp, Down, Up };
  enum class Policy { Stretch, NotLarger, NotSmaller };

  void fit_sizes(std::vector<ResizeAxis>& axes, const Shape& chosen, const Shape& sizes) const;
  double coordinate(const ResizeAxis& axis, int64_t index) const;
  double filter(double distance) const;

  Mode mode_;
  Transform transform_;
  Rounding rounding_;
  Policy policy_;
  bool antialias_, exclude_outside_;
  double cubic_;
  std::vector<int64_t> axes_;
};

}  // namespace ortcore::cpu

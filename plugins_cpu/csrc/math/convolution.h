// Multithreaded float32 convolutions and pools of channels-last tensors.
#pragma once

#include <array>

#include "kernels/elementwise.h"
#include "kernels/window.h"

namespace ortcore::cpu {

// A tensor with fewer spatial axes leaves the leading ones at their defaults.
using Volume = std::array<WindowAxis, 3>;

// Weights as ONNX orders them: [group, output, input, tap], or [group, input, output, tap] if
// `transposed`. The counts of channels are those of one group.
struct FilterShape {
  int64_t groups = 1, inputs = 0, outputs = 0, taps = 0;
  bool transposed = false;
  // Whether they are also packed for Winograd's method. That needs one group, two spatial axes,
  // 3 x 3 taps, no stride or dilation, and 16 channels or more on both sides.
  bool winograd = false;

  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs == 1 && !transposed; }
  // Winograd's kernel may write a tile twice. The depthwise one computes some channels twice, where
  // those do not fill a vector.
  bool adds_in_place() const { return !winograd && (outputs % 16 == 0 || !is_depthwise()); }
};

// y = activation(convolve(x, weights) + bias + addend).
struct Convolution {
  int64_t batch = 0;
  Volume axes;
  FilterShape filters;
  const float* x = nullptr;
  const float* weights = nullptr;  // Packed.
  const float* bias = nullptr;     // May be null.
  const float* addend = nullptr;   // May be null; or `y`, if `filters.adds_in_place()`.
  float* y = nullptr;
  Unary activation = {};
  float* scratch = nullptr;  // Of `scratch_size` floats.
};

// How many floats `pack_filters` writes. The layout depends on the instruction set.
int64_t packed_size(const FilterShape& shape);
void pack_filters(const FilterShape& shape, const float* weights, float* packed, int threads);
// Whether packed filters, which are not depthwise, hold no infinity or NaN.
bool are_finite(const FilterShape& shape, const float* packed);
// The transformed part of filters that were packed for Winograd's method, or null if it would give
// wrong results with these weights.
const float* winograd_filters(const FilterShape& shape, const float* packed);

// Neither `x` nor `y` may be empty.
int64_t scratch_size(const Convolution& convolution, int threads);
void convolve(const Convolution& convolution, int threads);
// The implementation of `convolve` for Winograd filters.
bool uses_winograd(const Convolution& convolution);
void convolve_winograd(const Convolution& convolution, int threads);
void convolve_depthwise(const Convolution& convolution, int threads);

enum class Pooling { Maximum, Average, AverageWithPadding };

void pool(Pooling pooling, int64_t batch, const Volume& axes, int64_t channels, const float* x,
          float* y, int threads);

inline int64_t divide_rounding_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t unit) { return divide_rounding_up(a, unit) * unit; }

}  // namespace ortcore::cpu

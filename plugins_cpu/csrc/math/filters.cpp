// Packed filters are, for each group, panels of output channels. A panel is a row-major matrix with
// a row for each tap and input channel, padded to whole vectors. Depthwise ones are [tap, channel].
#include <algorithm>

#include "kernels/convolution.h"
#include "kernels/packing.h"
#include "math/convolution.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {

int64_t packed_size(const FilterShape& shape) {
  const int64_t unit = shape.is_depthwise() ? 1 : convolution_kernels().lanes;
  return shape.groups * shape.taps * shape.inputs * round_up(shape.outputs, unit);
}

void pack_filters(const FilterShape& shape, const float* weights, float* packed, int threads) {
  const auto [groups, inputs, outputs, taps, transposed] = shape;
  if (packed_size(shape) == 0) return;
  const auto copy = packing_kernels().copy;
  if (shape.is_depthwise()) return copy({weights, 1, taps}, taps, groups, packed, groups);

  const ConvolutionKernels& kernels = convolution_kernels();
  const int64_t depth = taps * inputs, padded = round_up(outputs, kernels.lanes);
  const int64_t panels = divide_rounding_up(outputs, kernels.panel_width);
  const int64_t input_stride = transposed ? outputs * taps : taps;
  const int64_t output_stride = transposed ? taps : depth;
  parallel_for(threads, groups * panels, 1 + 512 / depth, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / panels, left = task % panels * kernels.panel_width;
      const int64_t columns = std::min<int64_t>(kernels.panel_width, shape.outputs - left);
      const int64_t width = round_up(columns, kernels.lanes);
      const float* source = weights + group * shape.outputs * depth + left * output_stride;
      float* panel = packed + (group * padded + left) * depth;
      if (columns < width) std::fill_n(panel, depth * width, 0.f);
      for (int64_t tap = 0; tap < shape.taps; ++tap) {
        copy({source + tap, input_stride, output_stride}, shape.inputs, columns,
             panel + tap * shape.inputs * width, width);
      }
    }
  });
}

}  // namespace ortcore::cpu

// Packed filters are, for each group, panels of output channels. A panel is a row-major matrix with
// a row for each tap and input channel, padded as `Panels` says. Winograd's are such panels of one
// tap, for each position of a tile. Depthwise filters are a matrix [tap, channel].
#include <algorithm>
#include <vector>

#include "kernels/channels.h"
#include "kernels/packing.h"
#include "kernels/winograd.h"
#include "math/panels.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

using Evaluation = std::array<float, 3>;

// The three taps are a polynomial, which is evaluated at each of Winograd's points.
std::vector<Evaluation> evaluations(int64_t size) {
  if (size == 2) return {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  constexpr double a = kWinogradNear, b = kWinogradFar;
  const auto at = [](double point, double other) {
    const double scale = 1 / (2 * point * point * (point * point - other * other));
    return Evaluation{float(scale), float(scale * point), float(scale * point * point)};
  };
  return {{float(1 / (a * a * b * b)), 0, 0}, at(a, b), at(-a, b), at(b, a), at(-b, a), {0, 0, 1}};
}

// `taps` has `count` floats for each of the nine, and room for three times that many more.
void transform_panel(int64_t size, float* taps, int64_t count, float* packed, int64_t stride) {
  const auto blend = channel_kernels().blend;
  const std::vector<Evaluation> points = evaluations(size);
  const int64_t down[] = {0, 3 * count, 6 * count}, across[] = {0, count, 2 * count};
  float* row = taps + 9 * count;
  for (const Evaluation& vertical : points) {
    blend(taps, down, vertical.data(), 3, row, 3 * count);
    for (const Evaluation& horizontal : points) {
      blend(row, across, horizontal.data(), 3, packed, count);
      packed += stride;
    }
  }
}

}  // namespace

int64_t packed_size(const FilterShape& shape) {
  if (shape.is_depthwise()) return shape.taps * shape.groups;
  const int64_t taps = shape.winograd ? (shape.winograd + 2) * (shape.winograd + 2) : shape.taps;
  return shape.groups * taps * shape.inputs * Panels(shape).padded;
}

void pack_filters(const FilterShape& shape, const float* weights, float* packed, int threads) {
  const int64_t groups = shape.groups, inputs = shape.inputs, outputs = shape.outputs;
  const int64_t taps = shape.taps;
  if (packed_size(shape) == 0) return;
  const auto copy = packing_kernels().copy;
  if (shape.is_depthwise()) return copy({weights, 1, taps}, taps, groups, packed, groups);

  const Panels panels(shape);
  const int64_t depth = taps * inputs, padded = panels.padded;
  const int64_t input_stride = shape.transposed ? outputs * taps : taps;
  const int64_t output_stride = shape.transposed ? taps : depth;
  parallel_for(threads, groups * panels.count, 1 + 512 / depth, [&](int64_t begin, int64_t end) {
    std::vector<float> untransformed;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / panels.count, index = task % panels.count;
      const int64_t left = panels.left(index), columns = panels.columns(index);
      const int64_t width = panels.padded_columns(index);
      if (shape.winograd) untransformed.resize(12 * inputs * width);
      const float* source = weights + group * outputs * depth + left * output_stride;
      float* panel =
          shape.winograd ? untransformed.data() : packed + (group * padded + left) * depth;
      if (columns < width) std::fill_n(panel, depth * width, 0.f);
      for (int64_t tap = 0; tap < taps; ++tap) {
        copy({source + tap, input_stride, output_stride}, inputs, columns,
             panel + tap * inputs * width, width);
      }
      if (shape.winograd) {
        transform_panel(shape.winograd, panel, inputs * width, packed + left * inputs,
                        padded * inputs);
      }
    }
  });
}

}  // namespace ortcore::cpu

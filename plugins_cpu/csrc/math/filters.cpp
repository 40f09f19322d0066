// Packed filters are, for each group, panels of output channels. A panel is a row-major matrix with
// a row for each tap and input channel, padded as `Panels` says. Depthwise filters are a matrix
// [tap, channel].
//
// After the panels comes a cache line of flags. Filters for Winograd's method end with panels of
// one tap for each position of a tile.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "kernels/channels.h"
#include "kernels/packing.h"
#include "kernels/winograd.h"
#include "math/panels.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Each is a float, 0 or 1.
enum Flag { kFinite, kUnmasked };
constexpr int64_t kFlagsSize = 16;

// The three taps are a polynomial, which is evaluated at 0, 1, -1 and infinity.
constexpr float kEvaluations[kWinogradInputs][3] = {
    {1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};

int64_t direct_size(const FilterShape& shape) {
  return shape.groups * shape.taps * shape.inputs * Panels(shape).padded;
}

bool all_finite(const float* values, int64_t count) {
  int others = 0;
  for (int64_t i = 0; i < count; ++i) others |= !std::isfinite(values[i]);
  return !others;
}

// Whether any 3 x 3 filter has both zero and other taps, as a causal or a pruned one does.
// Winograd's method cancels the pixel under such a tap only up to rounding, so a large one would
// leak through.
bool has_masked_taps(const float* taps, int64_t count) {
  int masked = 0;
  for (int64_t i = 0; i < count; ++i) {
    int zeros = 0;
    for (int tap = 0; tap < 9; ++tap) zeros += taps[tap * count + i] == 0;
    masked |= (zeros != 0) & (zeros != 9);
  }
  return masked;
}

// `taps` has `count` floats for each of the nine.
void transform_panel(const float* taps, int64_t count, float* packed, int64_t stride) {
  const auto blend = channel_kernels().blend;
  const int64_t down[] = {0, 3 * count, 6 * count}, across[] = {0, count, 2 * count};
  std::vector<float> row(3 * count);
  for (const float* vertical : kEvaluations) {
    blend(taps, down, vertical, 3, row.data(), 3 * count);
    for (const float* horizontal : kEvaluations) {
      blend(row.data(), across, horizontal, 3, packed, count);
      packed += stride;
    }
  }
}

}  // namespace

int64_t packed_size(const FilterShape& shape) {
  if (shape.is_depthwise()) return shape.taps * shape.groups;
  const int64_t positions = shape.winograd ? kWinogradPositions : 0;
  return direct_size(shape) + kFlagsSize + positions * shape.inputs * Panels(shape).padded;
}

bool are_finite(const FilterShape& shape, const float* packed) {
  return packed[direct_size(shape) + kFinite] != 0;
}

const float* winograd_filters(const FilterShape& shape, const float* packed) {
  if (!shape.winograd) return nullptr;
  const float* flags = packed + direct_size(shape);
  return flags[kUnmasked] != 0 ? flags + kFlagsSize : nullptr;
}

void pack_filters(const FilterShape& shape, const float* weights, float* packed, int threads) {
  const int64_t groups = shape.groups, inputs = shape.inputs, outputs = shape.outputs;
  const int64_t taps = shape.taps;
  if (direct_size(shape) == 0) return;
  const auto copy = packing_kernels().copy;
  if (shape.is_depthwise()) return copy({weights, 1, taps}, taps, groups, packed, groups);

  const Panels panels(shape);
  const int64_t depth = taps * inputs, padded = panels.padded;
  const int64_t input_stride = shape.transposed ? outputs * taps : taps;
  const int64_t output_stride = shape.transposed ? taps : depth;
  float* const flags = packed + direct_size(shape);
  std::atomic<bool> finite = true, masked = false;
  parallel_for(threads, groups * panels.count, 1 + 512 / depth, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / panels.count, index = task % panels.count;
      const int64_t left = panels.left(index), columns = panels.columns(index);
      const int64_t width = panels.padded_columns(index);
      const float* source = weights + group * outputs * depth + left * output_stride;
      float* panel = packed + (group * padded + left) * depth;
      if (columns < width) std::fill_n(panel, depth * width, 0.f);
      for (int64_t tap = 0; tap < taps; ++tap) {
        copy({source + tap, input_stride, output_stride}, inputs, columns,
             panel + tap * inputs * width, width);
      }
      if (!all_finite(panel, depth * width)) finite = false;
      if (shape.winograd) {
        if (has_masked_taps(panel, inputs * width)) masked = true;
        transform_panel(panel, inputs * width, flags + kFlagsSize + left * inputs, padded * inputs);
      }
    }
  });
  std::fill_n(flags, kFlagsSize, 0.f);
  flags[kFinite] = finite;
  flags[kUnmasked] = !masked;
}

}  // namespace ortcore::cpu

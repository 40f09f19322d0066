// Cuts depthwise convolutions and pools into lines.
#include "kernels/sliding.h"

#include <algorithm>
#include <vector>

#include "math/convolution.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// The fewest output elements that are worth giving to a thread.
constexpr int64_t kGrain = 4096;

// `whole` has the pointers of the first line, and all that is the same for every line.
void slide(void (*kernel)(const SlidingLine&), const SlidingLine& whole, int64_t batch,
           const Volume& axes, const SourceLine& input, bool count_padding, int threads) {
  const WindowAxis &d = axes[0], &h = axes[1], &w = axes[2];
  const int64_t channels = whole.channels, lines = batch * d.output * h.output;
  // The image is cut into strips, so that the lines of a window are still in cache for the next.
  // With few lines, as in one dimension, that also gives every thread a share.
  const int64_t fitting = cache_sizes().level2 / 16 / channels / w.stride / h.kernel / d.kernel;
  const int64_t most = lines < 4 * thread_count(threads) ? 64 : std::max<int64_t>(fitting, 32);
  const int64_t length =
      round_up(divide_rounding_up(w.output, divide_rounding_up(w.output, most)), 8);
  const int64_t pieces = divide_rounding_up(w.output, length);
  const int64_t grain = divide_rounding_up(kGrain, std::min(length, w.output) * channels);
  parallel_for(threads, lines * pieces, grain, [&](int64_t begin, int64_t end) {
    std::vector<SourceLine> sources;
    sources.reserve(8);
    SlidingLine line = whole;
    if (h.stride > 1) line.second_upcoming = sizeof(float) * w.input * channels;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task % lines, first = task / lines * length;
      const int64_t y = index % h.output, z = index / h.output % d.output;
      const int64_t image = index / h.output / d.output;
      const Interval planes = d.taps(z), rows = h.taps(y);
      sources.clear();
      for (int64_t i = planes.begin; i < planes.end; ++i) {
        for (int64_t j = rows.begin; j < rows.end; ++j) {
          const int64_t from = (image * d.input + d.source(z, i)) * h.input + h.source(y, j);
          const int64_t offset = input.weights ? (i * h.kernel + j) * w.kernel * channels : 0;
          sources.push_back({input.x + from * w.input * channels, input.weights + offset});
        }
      }
      line.sources = sources.data();
      if (!sources.empty()) {
        const uintptr_t ahead = sizeof(float) * (w.input + w.source(first, 0)) * channels;
        line.upcoming = reinterpret_cast<uintptr_t>(sources.back().x) + ahead;
      }
      line.source_count = std::ssize(sources);
      line.pixels = {first, std::min(first + length, w.output)};
      line.y = whole.y + index * w.output * channels;
      if (whole.addend) line.addend = whole.addend + index * w.output * channels;
      if (count_padding) {
        line.padded_source_count = double(d.padded_tap_count(z)) * h.padded_tap_count(y);
      }
      kernel(line);
    }
  });
}

}  // namespace

void convolve_depthwise(const Convolution& convolution, int threads) {
  const SlidingLine whole = {.axis = convolution.axes[2],
                             .channels = convolution.filters.groups,
                             .y = convolution.y,
                             .bias = convolution.bias,
                             .addend = convolution.addend,
                             .activation = convolution.activation};
  slide(sliding_kernels().depthwise, whole, convolution.batch, convolution.axes,
        {convolution.x, convolution.weights}, false, threads);
}

void pool(Pooling pooling, int64_t batch, const Volume& axes, int64_t channels, const float* x,
          float* y, int threads) {
  const SlidingKernels& kernels = sliding_kernels();
  slide(pooling == Pooling::Maximum ? kernels.maximum : kernels.average,
        {.axis = axes[2], .channels = channels, .y = y}, batch, axes, {x, nullptr},
        pooling == Pooling::AverageWithPadding, threads);
}

}  // namespace ortcore::cpu

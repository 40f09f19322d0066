#include "steps/normalization/channel_sums.h"

#include <algorithm>

#include "kernels/channels.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kGrain = 16384;

void sum_rows(const float* x, int64_t rows, int64_t channels, const float* mean, double* totals) {
  if (channels == 1) return channel_kernels().sum_run(x, rows, mean, totals);
  channel_kernels().sum_rows(x, rows, channels, mean, totals);
}

void sum_rows(const double* x, int64_t rows, int64_t channels, const double* mean, double* totals) {
  for (int64_t r = 0; r < rows; ++r, x += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      totals[c] += mean ? (x[c] - mean[c]) * (x[c] - mean[c]) : x[c];
    }
  }
}

}  // namespace

void require_channels(const Slot& x) {
  if (x.rank() < 2) refuse("the input has rank ", x.rank(), " where at least 2 was expected");
}

template <typename T>
double* channel_sums(Call& call, const Slot& input, const T* means) {
  const T* x = input.data<T>();
  const int64_t count = input.shape[0] * input.shape[1], pixels = product(input.shape.from(2));
  double* totals = call.scratch<double>(count);
  std::fill_n(totals, count, 0);
  if (input.size == 0) return totals;

  // A row-major tensor is treated as N x C images of one channel.
  const int64_t channels = input.layout == Layout::Plain ? 1 : input.shape[1];
  const int64_t height = std::max<int64_t>(kGrain / channels / 32 * 32, 128);
  const int64_t blocks = (pixels + height - 1) / height;
  double* partial = blocks == 1 ? totals : call.scratch<double>(count * blocks);
  const int64_t grain = 1 + kGrain / (std::min(height, pixels) * channels + 16);
  parallel_for(call.threads(), count / channels * blocks, grain, [&](int64_t begin, int64_t end) {
    std::fill(partial + begin * channels, partial + end * channels, 0);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / blocks, top = task % blocks * height;
      sum_rows(x + (image * pixels + top) * channels, std::min(height, pixels - top), channels,
               means ? means + image * channels : nullptr, partial + task * channels);
    }
  });
  for (int64_t first = 0; blocks > 1 && first < count; first += channels) {
    sum_rows(partial + first * blocks, blocks, channels, nullptr, totals + first);
  }
  return totals;
}

template double* channel_sums(Call&, const Slot&, const float*);
template double* channel_sums(Call&, const Slot&, const double*);

}  // namespace ortcore::cpu

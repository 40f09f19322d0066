// Float32 kernels with a parameter or a result for each channel, on the calling thread. `rows`
// are the pixels of a channels-last tensor; a `run` is part of one channel of a row-major one.
#pragma once

#include <cstdint>

#include "simd/isa.h"

namespace ortcore::cpu {

struct ChannelKernels {
  // y = (x - mean) * scale + shift. `y` may be `x`.
  void (*normalize_rows)(const float* x, float* y, int64_t rows, int64_t channels,
                         const float* mean, const float* scale, const float* shift);
  void (*normalize_run)(const float* x, float* y, int64_t count, float mean, float scale,
                        float shift);
  // Adds x to `totals`, or the square of x - mean if `mean` is not null.
  void (*sum_rows)(const float* x, int64_t rows, int64_t channels, const float* mean,
                   double* totals);
  void (*sum_run)(const float* x, int64_t count, const float* mean, double* total);
  // y[i] = the sum over t of weights[t] * x[offsets[t] + i].
  void (*blend)(const float* x, const int64_t* offsets, const float* weights, int64_t taps,
                float* y, int64_t count);
};

ORTCORE_KERNEL_FAMILY(ChannelKernels, channel_kernels)

}  // namespace ortcore::cpu

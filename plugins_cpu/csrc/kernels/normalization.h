// Float32 softmax and normalisation, on the calling thread. `y` may be `x`.
#pragma once

#include <cstdint>

#include "simd/isa.h"

namespace ortcore::cpu {

struct Moments {
  float mean;
  float inverse_deviation;
};

struct NormalizationKernels {
  // Over `count` contiguous elements.
  void (*softmax_row)(const float* x, float* y, int64_t count, bool logarithm);
  // Down each of `columns` adjacent columns, of `count` elements that are `stride` apart.
  void (*softmax_columns)(const float* x, float* y, int64_t count, int64_t columns, int64_t stride,
                          bool logarithm);
  // y = (x - mean) / sqrt(variance + epsilon) * scale + bias, where `bias` may be null. Unless
  // `centered`, the mean is taken to be zero, which makes it RMS normalisation.
  Moments (*normalize_row)(const float* x, const float* scale, const float* bias, float* y,
                           int64_t count, float epsilon, bool centered);
};

ORTCORE_KERNEL_FAMILY(NormalizationKernels, normalization_kernels)

}  // namespace ortcore::cpu

// Sliding windows that work on each channel separately: depthwise convolutions and pools. Tensors
// are channels-last, and a call computes part of one line of output, on the calling thread.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/window.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// A line of input that the windows cover, and its weights by tap and then by channel, if any.
struct SourceLine {
  const float* x;
  const float* weights;
};

struct SlidingLine {
  WindowAxis axis;
  Interval pixels = {};
  int64_t channels = 0;
  const SourceLine* sources = nullptr;
  int64_t source_count = 0;
  float* y = nullptr;  // At pixel 0, as `addend` is. It may overlap nothing that is read.

  // Memory to prefetch, as many bytes as this call writes. It may point anywhere.
  uintptr_t upcoming = 0;
  // The distance in bytes to a second line to prefetch, which a vertical stride brings in.
  int64_t second_upcoming = 0;

  // For `depthwise`: y = activation(sum + bias + addend). The pointers may be null.
  const float* bias = nullptr;
  const float* addend = nullptr;
  Unary activation = {};

  // For `average`: the number of lines including padding, or 0 if padding does not count.
  double padded_source_count = 0;
};

struct SlidingKernels {
  void (*depthwise)(const SlidingLine& line);
  void (*maximum)(const SlidingLine& line);
  void (*average)(const SlidingLine& line);
};

ORTCORE_KERNEL_FAMILY(SlidingKernels, sliding_kernels)

}  // namespace ortcore::cpu

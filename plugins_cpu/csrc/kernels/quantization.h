// Conversions between floats and bytes, over runs that have one scale and one zero point.
#pragma once

#include "simd/isa.h"

namespace ortcore::cpu {

struct Range {
  float low = 0, high = 0;
};

struct QuantizationKernels {
  // Widens `range` to hold the elements. NaN is ignored.
  Range (*widen_range)(Range range, const float* x, int64_t count);
  // y = saturate(round(x / scale) + zero), rounding half to even. NaN gives the lowest code.
  void (*quantize)(const float* x, float scale, int32_t zero, bool is_signed, uint8_t* y,
                   int64_t count);
  void (*dequantize)(const uint8_t* x, bool is_signed, float scale, int32_t zero, float* y,
                     int64_t count);
};

ORTCORE_KERNEL_FAMILY(QuantizationKernels, quantization_kernels)

}  // namespace ortcore::cpu

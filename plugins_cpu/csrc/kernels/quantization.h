// Conversions between floats and bytes, over runs that have one scale and one zero point.
#pragma once

#include "simd/isa.h"

namespace ortcore::cpu {

struct Range {
  float low = 0, high = 0;
  bool has_nan = false;
};

// A sum or product of two quantised tensors. The parameters are those of A, B and the result.
struct QuantizedArithmetic {
  bool multiplies, is_signed;
  float scales[3];
  int32_t zeros[3];
};

struct QuantizationKernels {
  // Widens `range` to hold the elements. NaN only sets `has_nan`.
  Range (*widen_range)(Range range, const float* x, int64_t count);
  // y = saturate(round(x / scale) + zero), rounding half to even. NaN gives the lowest value.
  void (*quantize)(const float* x, float scale, int32_t zero, bool is_signed, uint8_t* y,
                   int64_t count);
  void (*dequantize)(const uint8_t* x, bool is_signed, float scale, int32_t zero, float* y,
                     int64_t count);
  // An operand that does not advance has one element. `y` may be either operand.
  void (*combine)(const QuantizedArithmetic& how, const uint8_t* a, bool a_advances,
                  const uint8_t* b, bool b_advances, uint8_t* y, int64_t count);
  // y[i] = table[x[i]]. `y` may be `x`.
  void (*look_up)(const uint8_t* table, const uint8_t* x, uint8_t* y, int64_t count);
  // y = max(x, y).
  void (*keep_larger)(const uint8_t* x, bool is_signed, uint8_t* y, int64_t count);
  // sums[i] += x[i] ^ flip.
  void (*accumulate)(const uint8_t* x, uint8_t flip, int64_t* sums, int64_t count);
};

ORTCORE_KERNEL_FAMILY(QuantizationKernels, quantization_kernels)

}  // namespace ortcore::cpu

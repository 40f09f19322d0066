// Float32 functions that no epilogue needs, and conversions to and from float16.
#pragma once

#include <cstdint>

#include "simd/isa.h"

namespace ortcore::cpu {

enum class FunctionKind : int32_t {
  Floor,
  Ceil,
  Round,  // Ties go to even.
  Sin,
  Cos,
  Elu,   // x < 0 ? alpha * (exp(x) - 1) : x
  Selu,  // beta * Elu(x)
  Celu,  // x < 0 ? alpha * (exp(x / alpha) - 1) : x
};

// `y` may be `x`, but may not partly overlap it.
struct FunctionKernels {
  void (*apply)(FunctionKind kind, float alpha, float beta, const float* x, float* y,
                int64_t count);
  // These convert whole vectors, if there is an instruction for it, and return the number
  // converted.
  int64_t (*from_float16)(const uint16_t* x, float* y, int64_t count);
  int64_t (*to_float16)(const float* x, uint16_t* y, int64_t count);
};

ORTCORE_KERNEL_FAMILY(FunctionKernels, function_kernels)

}  // namespace ortcore::cpu

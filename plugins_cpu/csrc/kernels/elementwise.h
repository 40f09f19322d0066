// Float32 kernels over contiguous runs, on the calling thread. NaN and infinity are as in NumPy.
#pragma once

#include <cstdint>

#include "simd/isa.h"

namespace ortcore::cpu {

enum class BinaryKind : int32_t { Add, Sub, Mul, Div, Min, Max, PRelu };

enum class UnaryKind : int32_t {
  Identity,
  Abs,
  Neg,
  Square,
  Sqrt,
  Reciprocal,
  Exp,
  Log,
  Erf,
  Tanh,
  Sigmoid,
  Softplus,
  Relu,
  LeakyRelu,    // x < 0 ? alpha * x : x
  Clip,         // min(max(x, alpha), beta)
  HardSigmoid,  // clip(alpha * x + beta, 0, 1)
  HardSwish,    // x * clip(x / 6 + 0.5, 0, 1)
  Swish,        // x * sigmoid(alpha * x)
  Gelu,
  GeluTanh,
};

struct Unary {
  UnaryKind kind = UnaryKind::Identity;
  float alpha = 1;
  float beta = 0;
};

// `y` may be one of the inputs, but may not partly overlap one. No alignment is needed.
struct ElementwiseKernels {
  void (*unary)(Unary function, const float* x, float* y, int64_t count);
  void (*vector_vector)(BinaryKind kind, const float* a, const float* b, float* y, int64_t count);
  void (*vector_scalar)(BinaryKind kind, const float* a, float b, float* y, int64_t count);
  void (*scalar_vector)(BinaryKind kind, float a, const float* b, float* y, int64_t count);
  // For an empty input, these return 0, -infinity and infinity.
  float (*sum)(const float* x, int64_t count);
  float (*max)(const float* x, int64_t count);
  float (*min)(const float* x, int64_t count);
};

ORTCORE_KERNEL_FAMILY(ElementwiseKernels, elementwise_kernels)

}  // namespace ortcore::cpu

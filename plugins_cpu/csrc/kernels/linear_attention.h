// Float32 kernels for layers that carry a state of fixed size from token to token: linear attention
// and the short convolution that comes before it. They run on the calling thread.
#pragma once

#include "kernels/matrix.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// Some columns of one head's state S, which is depth x columns. Each token does:
//   S = diag(decay) @ S
//   S += outer(k, beta * (v - k @ S)), or outer(k, v) if there is no beta
//   output = scale * q @ S, for each of its queries
struct StateStrip {
  int64_t tokens = 0;  // At least one.
  int64_t depth = 0;
  int64_t columns = 0;  // At most `LinearAttentionKernels::strip_width`.
  int64_t queries = 1;
  // These have a row for each token.
  Matrix q = {};      // The queries are side by side.
  Matrix k = {};      // `depth` elements.
  Matrix v = {};      // `columns` elements.
  Matrix decay = {};  // `depth` factors, whose stride may be zero.
  Matrix beta = {};   // One element, or null.
  float scale = 1;
  float* output = nullptr;
  int64_t output_stride = 0;
  // The width of the whole head. It separates the state's rows, and a token's outputs.
  int64_t head_width = 0;
  const float* past = nullptr;
  float* present = nullptr;  // It may be `past`.
};

// Some channels of a causal depthwise convolution. Every array has a row for each position or tap,
// and the rows are `stride` apart.
struct CausalStrip {
  int64_t channels = 0;
  int64_t stride = 0;
  int64_t taps = 0;
  int64_t dilation = 1;
  const float* history = nullptr;  // The (taps - 1) * dilation positions that come before `x`.
  const float* x = nullptr;
  const float* weights = nullptr;
  const float* bias = nullptr;  // Or null.
  float* y = nullptr;
};

struct LinearAttentionKernels {
  int strip_width;
  // `scratch` holds depth x `strip_width` floats.
  void (*advance)(const StateStrip& strip, float* scratch);
  // Writes one position of `y`.
  void (*convolve)(const CausalStrip& strip, int64_t position);
};

ORTCORE_KERNEL_FAMILY(LinearAttentionKernels, linear_attention_kernels)

}  // namespace ortcore::cpu

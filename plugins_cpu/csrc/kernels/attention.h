// Float32 attention for a few queries of one head, on the calling thread.
#pragma once

#include "kernels/matrix.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// output = softmax(scale * q @ transpose(k) + mask) @ v.
struct Head {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 0;
  int64_t value_depth = 0;
  Matrix q = {};     // queries x depth
  Matrix k = {};     // keys x depth
  Matrix v = {};     // keys x value_depth
  Matrix mask = {};  // queries x keys, or null
  float* output = nullptr;
  int64_t output_stride = 0;
  float scale = 1;
  // If causal, query i sees the keys up to i + past.
  bool causal = false;
  int64_t past = 0;
  // Scores with a NaN or +infinity, or all -infinity, give NaN weights. If set, those become zero.
  bool zero_nan = false;
};

struct AttentionKernels {
  int max_queries;
  int64_t (*scratch_size)(int64_t depth, int64_t value_depth);
  // There is at least one query and one key.
  void (*attend)(const Head& head, float* scratch);
};

ORTCORE_KERNEL_FAMILY(AttentionKernels, attention_kernels)

}  // namespace ortcore::cpu

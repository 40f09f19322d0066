// Multithreaded attention for one token, over a KV cache in any of its formats.
#pragma once

#include "kernels/kv_cache.h"
#include "math/attention.h"

namespace ortcore::cpu {

// The keys or the values of every batch item and head.
struct CacheHeads {
  CacheRows first;                // Those of the first item's first head.
  int64_t head_stride = 0;        // In bytes.
  int64_t beams_stride = 0;       // Between one item's `beams` and the next one's.
  const float* scales = nullptr;  // [heads, depth], for an integer format.

  CacheRows at(int64_t item, int64_t head) const {
    CacheRows rows = first;
    rows.data += item * first.batch_stride + head * head_stride;
    if (rows.beams) rows.beams += item * beams_stride;
    return rows;
  }
};

// The members mean what those of `Attention` and `Head` do. Rows are contiguous.
struct Decoding {
  int64_t batch, heads, group, keys, depth, value_depth;
  const float* q;
  HeadStrides q_strides;
  CacheHeads k, v;
  const float* mask;
  HeadStrides mask_strides;
  float* output;
  HeadStrides output_strides;
  float scale;
  float softcap = 0;
  const float* sinks = nullptr;  // For each head, a score that only adds to softmax's denominator.
  bool zero_nan = false;
};

// In floats.
int64_t decoding_scratch_size(const Decoding& decoding);

// A query with no keys gets zeros. The result does not depend on the number of threads.
void decode(const Decoding& decoding, float* scratch, int threads);

}  // namespace ortcore::cpu

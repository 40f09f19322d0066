// Kernels that write a KV cache, and that attend to it in the format in which it is stored.
#pragma once

#include <cstddef>

#include "kernels/matrix.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// A 4-bit element is stored plus 8, and the first of a byte's two is in its low half.
enum class CacheFormat { Float32, Float16, Int8, Int4 };

[[gnu::always_inline]] constexpr int64_t nbytes_of(CacheFormat format, int64_t count) {
  return count * (32 >> static_cast<int>(format)) / 8;
}

// One head's keys or values, with a row for each token. Strides count bytes.
struct CacheRows {
  const std::byte* data = nullptr;
  int64_t stride = 0;
  CacheFormat format = CacheFormat::Float32;
  // In a beam search, how many batch items away each token is stored. Otherwise null.
  const int32_t* beams = nullptr;
  int64_t batch_stride = 0;

  // Always inlined, because kernels of every instruction set call them.
  [[gnu::always_inline]] const std::byte* row(int64_t token) const {
    return data + token * stride + (beams ? beams[token] * batch_stride : 0);
  }
  [[gnu::always_inline]] CacheRows from(int64_t token) const {
    return {data + token * stride, stride, format, beams ? beams + token : nullptr, batch_stride};
  }
};

inline constexpr int64_t kMaxChunkKeys = 256;
// The rows of `KeyChunk::q` are padded with zeros to a multiple of the widest vector.
inline constexpr int64_t kQueryPadding = 16;

// Where each part of a query's result for one chunk lies. Weights are exp(score - peak), and the
// sums are those of the weighted values. If every score is -infinity, so is the peak, and the
// weights are zeros.
enum PartialResult { kPeak, kTotalWeight, kSums };

// Attention of the queries that share a head of K and V, to a chunk of its keys.
struct KeyChunk {
  int64_t queries;
  int64_t keys;  // From 1 to kMaxChunkKeys.
  int64_t depth, value_depth;
  Matrix q;                    // Already scaled.
  CacheRows k, v;              // They have the same format.
  const std::byte* next_keys;  // The rows that will probably be read next, to prefetch.
  Matrix mask;                 // queries x keys, with contiguous rows, or null.
  float softcap;
  float* results;  // A row of kSums + value_depth for each query.
};

struct KvCacheKernels {
  void (*attend)(const KeyChunk& chunk);
  // These convert one row. `scales` has a factor for each element of an integer format.
  void (*encode)(const float* x, int64_t count, const float* scales, CacheFormat format,
                 std::byte* row);
  void (*decode)(const std::byte* row, int64_t count, const float* scales, CacheFormat format,
                 float* y);
};

ORTCORE_KERNEL_FAMILY(KvCacheKernels, kv_cache_kernels)

}  // namespace ortcore::cpu

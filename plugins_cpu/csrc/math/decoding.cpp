// A decoder may have fewer heads of K and V than there are threads, so the keys are split too.
// Each chunk of them gets a softmax of its own, and the results are then merged, as in Dao and
// others' Flash-Decoding.
#include "math/decoding.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Short contexts get smaller chunks, so that there are still enough to share out evenly.
constexpr int64_t kMinChunkKeys = 64, kChunksWanted = 8;
// The fewest elements that are worth giving to a thread.
constexpr int64_t kTaskSize = 1 << 13;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t chunk_count(int64_t keys) {
  return std::max(divide_up(keys, kMaxChunkKeys),
                  std::min(divide_up(keys, kMinChunkKeys), kChunksWanted));
}

int64_t padded_depth(const Decoding& task) {
  return divide_up(task.depth, kQueryPadding) * kQueryPadding;
}

// Threads share no cache line of the results.
int64_t results_per_chunk(const Decoding& task) {
  return divide_up(task.group * (kSums + task.value_depth), 16) * 16;
}

int64_t offset_of(const Decoding& task, HeadStrides strides, int64_t query) {
  return query / task.heads * strides.batch + query % task.heads * strides.head;
}

// The scales of an integer cache go into the query, so that the kernel need not apply them.
void scale_query(const Decoding& task, int64_t query, float* row) {
  const float* from = task.q + offset_of(task, task.q_strides, query);
  std::transform(from, from + task.depth, row, [scale = task.scale](float x) { return x * scale; });
  std::fill(row + task.depth, row + padded_depth(task), 0.f);
  if (!task.k.scales) return;
  const float* scales = task.k.scales + query % task.heads / task.group * task.depth;
  std::transform(row, row + task.depth, scales, row, std::multiplies());
}

// Weights of zero still give NaN where V has a NaN or an infinity.
void sum_without_weights(const Decoding& task, int64_t query, float* y) {
  const CacheRows v = task.v.at(query / task.heads, query % task.heads / task.group);
  std::fill_n(y, task.value_depth, 0.f);
  for (int64_t key = 0; v.format == CacheFormat::Float32 && key < task.keys; ++key) {
    const auto* row = reinterpret_cast<const float*>(v.row(key));
    for (int64_t i = 0; i < task.value_depth; ++i) y[i] += 0 * row[i];
  }
}

void merge_chunks(const Decoding& task, int64_t query, const float* results) {
  const int64_t chunks = chunk_count(task.keys), stride = results_per_chunk(task);
  const int64_t head = query % task.heads, depth = task.value_depth;
  const float* first =
      results + query / task.group * chunks * stride + query % task.group * (kSums + depth);
  const float* const end = first + chunks * stride;
  const float sink = task.sinks ? task.sinks[head] : -INFINITY;
  float peak = sink;
  for (const float* part = first; part < end; part += stride) peak = std::max(peak, part[kPeak]);

  float* y = task.output + offset_of(task, task.output_strides, query);
  std::fill_n(y, depth, 0.f);
  if (!chunks) return;
  float total = task.sinks ? std::exp(sink - peak) : 0;
  for (const float* part = first; part < end; part += stride) {
    const float weight = std::exp(part[kPeak] - peak);
    total += weight * part[kTotalWeight];
    for (int64_t i = 0; i < depth; ++i) y[i] += weight * part[kSums + i];
  }
  if (task.zero_nan && !(total > 0)) return sum_without_weights(task, query, y);
  for (int64_t i = 0; i < depth; ++i) y[i] /= total;
  if (!task.v.scales) return;
  std::transform(y, y + depth, task.v.scales + head / task.group * depth, y, std::multiplies());
}

}  // namespace

int64_t decoding_scratch_size(const Decoding& task) {
  const int64_t queries = task.batch * task.heads;
  return queries * padded_depth(task) +
         queries / task.group * chunk_count(task.keys) * results_per_chunk(task);
}

void decode(const Decoding& task, float* scratch, int threads) {
  const int64_t queries = task.batch * task.heads, depth = padded_depth(task);
  const int64_t chunks = chunk_count(task.keys), width = depth + task.value_depth + 1;
  float* const results = scratch + queries * depth;
  parallel_for(threads, queries, kTaskSize / width + 1, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      scale_query(task, query, scratch + query * depth);
    }
  });

  // Chunks begin at whole vectors of keys, and are as even as that allows.
  const int64_t vectors = divide_up(task.keys, kQueryPadding);
  const auto start_of = [&](int64_t chunk) {
    return std::min(chunk * vectors / chunks * kQueryPadding, task.keys);
  };
  const auto rows_of = [&](const CacheHeads& cache, int64_t index) {
    const int64_t query = index / chunks * task.group;
    return cache.at(query / task.heads, query % task.heads / task.group)
        .from(start_of(index % chunks));
  };
  const int64_t count = queries / task.group * chunks;
  const auto attend = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t query = index / chunks * task.group, key = start_of(index % chunks);
      const float* mask =
          task.mask ? task.mask + offset_of(task, task.mask_strides, query) + key : nullptr;
      kv_cache_kernels().attend({.queries = task.group,
                                 .keys = start_of(index % chunks + 1) - key,
                                 .depth = task.depth,
                                 .value_depth = task.value_depth,
                                 .q = {scratch + query * depth, depth},
                                 .k = rows_of(task.k, index),
                                 .v = rows_of(task.v, index),
                                 .next_keys = rows_of(task.k, std::min(index + 1, count - 1)).data,
                                 .mask = {mask, task.mask_strides.head},
                                 .softcap = task.softcap,
                                 .results = results + index * results_per_chunk(task)});
    }
  };
  const int64_t chunk_size = std::clamp<int64_t>(task.keys, 1, kMinChunkKeys) * width;
  parallel_for(threads, count, kTaskSize / chunk_size + 1, attend);

  const auto merge = [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) merge_chunks(task, query, results);
  };
  parallel_for(threads, queries, 4 * kTaskSize / (chunks * width + 1) + 1, merge);
}

}  // namespace ortcore::cpu

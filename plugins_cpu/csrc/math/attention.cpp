#include "math/attention.h"

#include <algorithm>
#include <vector>

#include "kernels/packing.h"
#include "math/decoding.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// The fewest multiply-adds that are worth giving to a thread.
constexpr int64_t kTaskWork = 1 << 15;
constexpr int64_t kMaxCompactSize = 1 << 20;

// A single query, which a decoder has at every token, would leave the kernel's other lanes idle.
bool is_decoding(const Attention& attention) {
  const Head& head = attention.first;
  return head.queries == 1 && head.q.column_stride == 1 && head.k.column_stride == 1 &&
         head.v.column_stride == 1 && (!head.mask.data || head.mask.column_stride == 1) &&
         (!head.causal || head.past >= 0);
}

// Rows of one head among many lie far apart, and crowd a few sets of the cache. Where many blocks
// of queries will read them, a thread first copies its head's K and V together.
int64_t compact_size(const Head& head) {
  const int64_t depths = head.depth + head.value_depth;
  const bool pays = head.queries > 3 * attention_kernels().max_queries &&
                    head.k.row_stride + head.v.row_stride > depths &&
                    head.keys <= kMaxCompactSize / (depths + 1);
  return pays ? head.keys * depths : 0;
}

int64_t scratch_per_thread(const Attention& attention) {
  const Head& head = attention.first;
  const int64_t size =
      attention_kernels().scratch_size(head.depth, head.value_depth) + compact_size(head);
  return (size + 31) / 32 * 32;  // So that threads share no cache line.
}

Head head_at(const Attention& attention, int64_t index) {
  const int64_t item = index / attention.heads, number = index % attention.heads;
  const auto offset = [&](HeadStrides strides, int64_t group = 1) {
    return item * strides.batch + number / group * strides.head;
  };
  Head head = attention.first;
  head.q.data += offset(attention.q);
  head.k.data += offset(attention.k, attention.group);
  head.v.data += offset(attention.v, attention.group);
  if (head.mask.data) head.mask.data += offset(attention.mask);
  head.output += offset(attention.output);
  return head;
}

Decoding as_decoding(const Attention& attention) {
  const Head& head = attention.first;
  const auto cache = [](Matrix first, HeadStrides strides) {
    const auto* data = reinterpret_cast<const std::byte*>(first.data);
    return CacheHeads{
        {data, 4 * first.row_stride, CacheFormat::Float32, nullptr, 4 * strides.batch},
        4 * strides.head};
  };
  return {.batch = attention.batch,
          .heads = attention.heads,
          .group = attention.group,
          .keys = head.causal ? std::min(head.keys, head.past + 1) : head.keys,
          .depth = head.depth,
          .value_depth = head.value_depth,
          .q = head.q.data,
          .q_strides = attention.q,
          .k = cache(head.k, attention.k),
          .v = cache(head.v, attention.v),
          .mask = head.mask.data,
          .mask_strides = attention.mask,
          .output = head.output,
          .output_strides = attention.output,
          .scale = head.scale,
          .zero_nan = head.zero_nan};
}

// Makes `head` read K and V from `copy`, filling the copy first if `fresh` is set.
void read_compactly(Head& head, float* copy, bool fresh) {
  float* values = copy + head.keys * head.depth;
  if (fresh) {
    packing_kernels().copy(head.k, head.keys, head.depth, copy, head.depth);
    packing_kernels().copy(head.v, head.keys, head.value_depth, values, head.value_depth);
  }
  head.k = {copy, head.depth};
  head.v = {values, head.value_depth};
}

void attend_in_blocks(const Attention& attention, float* scratch, int64_t grain, int threads) {
  const AttentionKernels& kernels = attention_kernels();
  const Head& first = attention.first;
  const int64_t width = kernels.max_queries, blocks = (first.queries + width - 1) / width;
  const int64_t per_thread = scratch_per_thread(attention);
  // If K and V are copied, this records which head each thread has copied.
  std::vector<int64_t> held(compact_size(first) ? thread_count(threads) : 0, -1);

  const auto run = [&](int64_t begin, int64_t end, int slot) {
    float* own = scratch + slot * per_thread;
    for (int64_t task = begin; task < end; ++task) {
      Head head = head_at(attention, task / blocks);
      if (!held.empty()) {
        const int64_t wanted = task / blocks / attention.group;
        const bool fresh = held[slot] != wanted;
        if (fresh) held[slot] = wanted;
        read_compactly(head, own + kernels.scratch_size(head.depth, head.value_depth), fresh);
      }
      const int64_t top = task % blocks * width;
      head.queries = std::min(width, first.queries - top);
      head.q = head.q.from(top, 0);
      if (head.mask.data) head.mask = head.mask.from(top, 0);
      head.output += top * head.output_stride;
      head.past += top;
      kernels.attend(head, own);
    }
  };
  parallel_for(threads, attention.batch * attention.heads * blocks, grain / width + 1, run);
}

}  // namespace

int64_t attention_scratch_size(const Attention& attention, int threads) {
  if (is_decoding(attention)) return decoding_scratch_size(as_decoding(attention));
  return scratch_per_thread(attention) * thread_count(threads);
}

void attend(const Attention& attention, float* scratch, int threads) {
  const Head& first = attention.first;
  const int64_t heads = attention.batch * attention.heads;
  if (heads == 0 || first.queries == 0 || first.value_depth == 0) return;
  if (first.keys == 0) {
    for (int64_t index = 0; index < heads; ++index) {
      float* output = head_at(attention, index).output;
      for (int64_t i = 0; i < first.queries; ++i) {
        std::fill_n(output + i * first.output_stride, first.value_depth, 0.f);
      }
    }
    return;
  }

  if (is_decoding(attention)) return decode(as_decoding(attention), scratch, threads);
  const int64_t queries_per_task = kTaskWork / first.keys / (first.depth + first.value_depth);
  attend_in_blocks(attention, scratch, queries_per_task, threads);
}

}  // namespace ortcore::cpu

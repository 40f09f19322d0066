#include "steps/attention/head_attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/normalization.h"
#include "math/attention.h"
#include "math/gemm.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kQueryBlock = 48;
// Up to this many tokens are decoded one by one. The block kernel has a lane for each token.
constexpr int64_t kMaxDecodedTokens = 4;

struct Keys {
  int64_t begin, end;
};

Keys visible_keys(const HeadAttention& task, int64_t item, int64_t query) {
  const auto [keys, past, evicted] = task.extents[item];
  const int64_t position = past + query;
  const int64_t end =
      task.right < 0 ? keys : std::clamp<int64_t>(position + task.right + 1, 0, keys);
  return {task.left < 0 ? 0 : std::clamp<int64_t>(position - task.left, 0, end), end};
}

const float* bias_row(const HeadAttention& task, int64_t item, int64_t head, int64_t query) {
  return task.bias.row(item, head, query) + task.extents[item].evicted;
}

HeadStrides strides(const HeadView& view) { return {view.batch_stride, view.head_stride}; }

bool sees_nothing(const HeadAttention& task, int64_t item, int64_t head, int64_t query) {
  const auto [begin, end] = visible_keys(task, item, query);
  if (!task.bias.data) return begin == end;
  const float* bias = bias_row(task, item, head, query);
  return std::all_of(bias + begin, bias + end, [](float term) { return term == -INFINITY; });
}

bool suits_fused_kernel(const HeadAttention& task) {
  if (task.softcap > 0 || task.sinks || task.scores.data) return false;
  for (int64_t item = 0; item < task.q.batch; ++item) {
    const int64_t first = visible_keys(task, item, 0).begin;
    if (first != visible_keys(task, item, task.q.tokens - 1).begin) return false;
  }
  return true;
}

// Calls `function(first item, count)` for each run of batch items that have the same extent.
template <typename Function>
void for_each_extent(const HeadAttention& task, const Function& function) {
  for (int64_t item = 0, next = 1; item < task.q.batch; item = next++) {
    while (next < task.q.batch && task.extents[next] == task.extents[item]) ++next;
    function(item, next - item);
  }
}

void decode_token(Call& call, const HeadAttention& task, int64_t item, int64_t count,
                  int64_t token) {
  const Keys keys = visible_keys(task, item, token);
  const auto visible = [&](CacheHeads heads) {
    heads.first = heads.at(item, 0).from(keys.begin);
    return heads;
  };
  const Decoding decoding = {
      .batch = count,
      .heads = task.q.heads,
      .group = task.q.heads / task.k.heads,
      .keys = keys.end - keys.begin,
      .depth = task.q.depth,
      .value_depth = task.v.depth,
      .q = task.q.row(item, 0, token),
      .q_strides = strides(task.q),
      .k = visible(task.k.rows),
      .v = visible(task.v.rows),
      .mask = task.bias.data ? bias_row(task, item, 0, token) + keys.begin : nullptr,
      .mask_strides = strides(task.bias),
      .output = task.y.row(item, 0, token),
      .output_strides = strides(task.y),
      .scale = task.scale,
      .softcap = task.softcap,
      .sinks = task.sinks};
  decode(decoding, call.scratch<float>(decoding_scratch_size(decoding)), call.threads());
}

void attend_fused(Call& call, const HeadAttention& task, const HeadView& k, const HeadView& v,
                  int64_t item, int64_t count) {
  const auto [keys, past, evicted] = task.extents[item];
  const int64_t skipped = visible_keys(task, item, 0).begin;
  const Attention attention = {
      .first = {.queries = task.q.tokens,
                .keys = keys - skipped,
                .depth = task.q.depth,
                .value_depth = task.v.depth,
                .q = task.q.matrix(item, 0),
                .k = k.matrix(item, 0).from(skipped, 0),
                .v = v.matrix(item, 0).from(skipped, 0),
                .mask = task.bias.data ? task.bias.matrix(item, 0).from(0, evicted + skipped)
                                       : Matrix{},
                .output = task.y.row(item, 0, 0),
                .output_stride = task.y.token_stride,
                .scale = task.scale,
                .causal = task.right >= 0,
                .past = past + task.right - skipped},
      .batch = count,
      .heads = task.q.heads,
      .group = task.q.heads / task.k.heads,
      .q = strides(task.q),
      .k = strides(k),
      .v = strides(v),
      .mask = strides(task.bias),
      .output = strides(task.y)};
  attend(attention, call.scratch<float>(attention_scratch_size(attention, call.threads())),
         call.threads());
}

// Turns one query's scaled scores for the keys `held` into weights. `row` has one spare element.
void weigh(const HeadAttention& task, int64_t item, int64_t head, int64_t query, Keys held,
           float* row) {
  const ElementwiseKernels& kernels = elementwise_kernels();
  const int64_t count = held.end - held.begin;
  const auto reach = [&](ScoreStage stage) {
    if (!task.scores.data || task.stage != stage) return;
    std::copy_n(row, count, task.scores.row(item, head, query));
  };
  reach(ScoreStage::Scaled);
  if (task.softcap > 0) {
    kernels.vector_scalar(BinaryKind::Div, row, task.softcap, row, count);
    kernels.unary({UnaryKind::Tanh}, row, row, count);
    kernels.vector_scalar(BinaryKind::Mul, row, task.softcap, row, count);
  }
  reach(ScoreStage::Capped);
  const auto [begin, end] = visible_keys(task, item, query);
  float *first = row + (begin - held.begin), *last = row + (end - held.begin);
  std::fill(row, first, -INFINITY);
  std::fill(last, row + count, -INFINITY);
  if (task.bias.data) {
    kernels.vector_vector(BinaryKind::Add, first, bias_row(task, item, head, query) + begin, first,
                          end - begin);
  }
  reach(ScoreStage::Biased);
  if (sees_nothing(task, item, head, query)) {
    std::fill_n(row, count, 0.f);
  } else {
    row[count] = task.sinks ? task.sinks[head] : -INFINITY;
    normalization_kernels().softmax_row(row, row, count + 1, false);
  }
  reach(ScoreStage::Weights);
}

void attend_by_blocks(Call& call, const HeadAttention& task, const HeadView& k, const HeadView& v) {
  const HeadView& q = task.q;
  const int64_t blocks = (q.tokens + kQueryBlock - 1) / kQueryBlock, stride = k.tokens + 1;
  const int64_t per_thread = checked_multiply(std::min(q.tokens, kQueryBlock), stride);
  float* scratch = call.scratch<float>(checked_multiply(per_thread, thread_count(call.threads())));
  const auto run = [&](int64_t begin, int64_t end, int slot) {
    float* own = scratch + slot * per_thread;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t item = index / blocks / q.heads, head = index / blocks % q.heads;
      const int64_t top = index % blocks * kQueryBlock,
                    rows = std::min(kQueryBlock, q.tokens - top);
      const int64_t shared = head / (q.heads / task.k.heads);
      const Keys held = task.scores.data ? Keys{0, task.scores.depth}
                                         : Keys{visible_keys(task, item, top).begin,
                                                visible_keys(task, item, top + rows - 1).end};
      const Matrix keys = k.matrix(item, shared).from(held.begin, 0);
      multiply({rows,
                held.end - held.begin,
                q.depth,
                q.matrix(item, head).from(top, 0),
                keys.transposed(),
                own,
                stride,
                {task.scale}},
               1);
      for (int64_t i = 0; i < rows; ++i) weigh(task, item, head, top + i, held, own + i * stride);
      const int64_t used = std::min(held.end, task.extents[item].keys) - held.begin;
      multiply({rows,
                task.v.depth,
                used,
                {own, stride},
                v.matrix(item, shared).from(held.begin, 0),
                task.y.row(item, head, top),
                task.y.token_stride},
               1);
    }
  };
  parallel_for(call.threads(), q.batch * q.heads * blocks, 1, run);
}

}  // namespace

HeadAttention::HeadAttention(const HeadView& queries, const CacheView& keys,
                             const CacheView& values, double factor, int64_t past)
    : q(queries),
      k(keys),
      v(values),
      scale(static_cast<float>(factor ? factor : 1 / std::sqrt(q.depth))) {
  if (q.batch != k.batch || q.depth != k.depth || q.depth == 0 || k.batch != v.batch ||
      k.heads != v.heads || k.tokens != v.tokens || k.heads == 0 || q.heads % k.heads != 0) {
    refuse("as [batch, heads, tokens, head size], Q is ", q.shape(), ", K is ", k.shape(),
           " and V is ", v.shape(), ", which do not fit");
  }
  extents.assign(q.empty() ? 0 : q.batch, {k.tokens, past});
}

void HeadAttention::set_bias(const Slot& slot) {
  const int64_t columns = slot.rank() ? slot.shape.back() : 1;
  const Shape shape = {q.batch, q.heads, q.tokens, columns};
  if (!(broadcast_shapes(slot.shape, shape) == shape)) {
    refuse("a mask of shape ", slot.shape, " cannot be broadcast to ", shape);
  }
  const Shape strides = broadcast_strides(slot.shape, 4);
  bias = {const_cast<float*>(slot.data<float>()),
          q.batch,
          q.heads,
          q.tokens,
          columns,
          strides[0],
          strides[1],
          strides[2]};
}

void HeadAttention::write_scores(Call& call, size_t index, ScoreStage wanted, int64_t columns) {
  if (!call.has_output(index)) return;
  const Shape shape = {q.batch, q.heads, q.tokens, columns};
  scores = HeadView::of("QK", call.output(index, ElementType::Float32, shape));
  stage = wanted;
}

void HeadAttention::run(Call& call, bool joined) {
  Slot& result = call.output(0, ElementType::Float32,
                             joined ? Shape{q.batch, q.tokens, checked_multiply(q.heads, v.depth)}
                                    : Shape{q.batch, q.heads, q.tokens, v.depth});
  if (q.empty()) return;
  y = HeadView::of("Y", result, q.heads);
  // Beyond this a window hides nothing, and within it no position overflows.
  const int64_t reach = q.tokens + k.tokens;
  left = std::min(left, reach);
  right = std::min(right, reach);
  int64_t used = scores.data ? scores.depth : 0;
  for (Extent& extent : extents) {
    if (bias.data) extent.keys = std::min(extent.keys, bias.depth - extent.evicted);
    used = std::max(used, extent.keys);
  }
  if (q.tokens <= kMaxDecodedTokens && !scores.data && k.format() == v.format()) {
    for_each_extent(*this, [&](int64_t item, int64_t count) {
      for (int64_t token = 0; token < q.tokens; ++token)
        decode_token(call, *this, item, count, token);
    });
  } else {
    const HeadView keys = k.floats(call, used), values = v.floats(call, used);
    if (!suits_fused_kernel(*this)) return attend_by_blocks(call, *this, keys, values);
    for_each_extent(*this, [&](int64_t item, int64_t count) {
      attend_fused(call, *this, keys, values, item, count);
    });
  }
  for_each_row(call, y, [&](int64_t item, int64_t head, int64_t query) {
    float* row = y.row(item, head, query);
    if (std::isnan(*row) && sees_nothing(*this, item, head, query)) std::fill_n(row, y.depth, 0.f);
  });
}

}  // namespace ortcore::cpu

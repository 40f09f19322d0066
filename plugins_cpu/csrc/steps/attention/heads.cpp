#include "steps/attention/heads.h"

#include <algorithm>

#include "engine/strided.h"

namespace ortcore::cpu {
namespace {

float* copy_rows(Matrix from, int64_t rows, int64_t depth, float* to) {
  if (from.row_stride == depth) return std::copy_n(from.data, rows * depth, to);
  for (int64_t row = 0; row < rows; ++row) to = std::copy_n(from.from(row, 0).data, depth, to);
  return to;
}

}  // namespace

HeadView HeadView::dense(const float* data, Dimensions shape) {
  const int64_t head_size = shape[2] * shape[3];
  return {const_cast<float*>(data), shape[0],  shape[1], shape[2], shape[3],
          shape[1] * head_size,     head_size, shape[3]};
}

HeadView HeadView::of(const char* name, const Slot& slot, int64_t heads) {
  const Shape& shape = slot.shape;
  if (slot.rank() == 4) {
    if (heads && heads != shape[1]) refuse(name, " has ", shape[1], " heads, not ", heads);
    return dense(slot.data<float>(), shape);
  }
  if (slot.rank() != 3) refuse(name, " has ", slot.rank(), " axes where 3 or 4 were expected");
  if (heads <= 0 || shape[2] == 0 || shape[2] % heads != 0) {
    refuse("the last axis of ", name, ", of size ", shape[2], ", does not make ", heads, " heads");
  }
  const int64_t depth = shape[2] / heads;
  return {const_cast<float*>(slot.data<float>()),
          shape[0],
          heads,
          shape[1],
          depth,
          shape[1] * shape[2],
          depth,
          shape[2]};
}

HeadView HeadView::some_heads(int64_t first, int64_t count) const {
  HeadView part = *this;
  part.data += first * head_stride;
  part.heads = count;
  return part;
}

void extend_cache(Call& call, const HeadView& past, const HeadView& fresh, const HeadView& present,
                  std::span<const CacheGrowth> growths) {
  if (past.data &&
      (past.batch != fresh.batch || past.heads != fresh.heads || past.depth != fresh.depth)) {
    refuse("a cache of shape ", past.shape(), " cannot take heads of shape ", fresh.shape());
  }
  for (const auto [kept, added] : growths) {
    if (kept < 0 || kept > past.tokens) {
      refuse("the cache holds ", past.tokens, " tokens, where ", kept, " are said to be past");
    }
    if (added < 0 || added > fresh.tokens || added > present.tokens - kept) {
      refuse(added, " of ", fresh.tokens, " new tokens cannot follow ", kept, " in a cache for ",
             present.tokens);
    }
  }
  if (present.empty()) return;
  const int64_t depth = present.depth, head_size = present.tokens * depth;
  const auto extend = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t item = index / present.heads, head = index % present.heads;
      const auto [kept, added] = growths[growths.size() == 1 ? 0 : item];
      float *const first = present.row(item, head, 0), *next = first;
      if (kept) next = copy_rows(past.matrix(item, head), kept, depth, next);
      next = copy_rows(fresh.matrix(item, head), added, depth, next);
      if (past.tokens == present.tokens) {
        const int64_t used = kept + added;
        copy_rows(past.matrix(item, head).from(used, 0), past.tokens - used, depth, next);
      } else {
        std::fill(next, first + head_size, 0.f);
      }
    }
  };
  parallel_for(call.threads(), present.batch * present.heads, grain_for(head_size * sizeof(float)),
               extend);
}

HeadView concatenated_cache(Call& call, const Slot* past, const HeadView& fresh, size_t output) {
  if (!past && !call.has_output(output)) return fresh;
  const HeadView old = past ? HeadView::of("the cache", *past) : HeadView{};
  const Shape shape = {fresh.batch, fresh.heads, checked_add(old.tokens, fresh.tokens),
                       fresh.depth};
  const HeadView present =
      HeadView::of("the cache", call.output(output, ElementType::Float32, shape));
  const CacheGrowth growth = {old.tokens, fresh.tokens};
  extend_cache(call, old, fresh, present, {&growth, 1});
  return present;
}

void Rotation::apply(Call& call, const HeadView& x, const int64_t* rows, const HeadView& y) const {
  if (pairs > row_stride || pairs > x.depth / 2) {
    refuse(pairs, " pairs cannot be rotated in heads of size ", x.depth, " with ", row_stride,
           " angles");
  }
  if (x.empty()) return;
  for (int64_t row : std::span(rows, x.batch * x.tokens)) {
    if (row < 0 || row >= positions) {
      refuse("position ", row, " is out of range for a table of ", positions, " positions");
    }
  }
  for_each_row(call, x, [&](int64_t item, int64_t head, int64_t token) {
    const int64_t offset = rows[item * x.tokens + token] * row_stride;
    const float *from = x.row(item, head, token), *c = cosines + offset, *s = sines + offset;
    float* to = y.row(item, head, token);
    const auto rotate = [&](int64_t i, int64_t first, int64_t second) {
      const float a = from[first], b = from[second];
      to[first] = a * c[i] - b * s[i];
      to[second] = b * c[i] + a * s[i];
    };
    if (interleaved) {
      for (int64_t i = 0; i < pairs; ++i) rotate(i, 2 * i, 2 * i + 1);
    } else {
      for (int64_t i = 0; i < pairs; ++i) rotate(i, i, pairs + i);
    }
    if (to != from) std::copy(from + 2 * pairs, from + x.depth, to + 2 * pairs);
  });
}

}  // namespace ortcore::cpu

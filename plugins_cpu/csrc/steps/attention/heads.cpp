#include "steps/attention/heads.h"

#include <algorithm>
#include <span>

namespace ortcore::cpu {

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

// Float32 tensors seen as [batch, heads, tokens, depth], for the attention and rotary steps.
#pragma once

#include "engine/step.h"
#include "kernels/matrix.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {

// The depth is contiguous. Only a view of an output or a temporary may be written.
struct HeadView {
  float* data = nullptr;
  int64_t batch = 0, heads = 0, tokens = 0, depth = 0;
  int64_t batch_stride = 0, head_stride = 0, token_stride = 0;

  // Views a tensor that has those four axes, or [batch, tokens, heads * depth]. `heads` may be 0
  // for the former.
  static HeadView of(const char* name, const Slot& slot, int64_t heads = 0);
  // Views row-major elements with the four axes of `shape`.
  static HeadView dense(const float* data, Dimensions shape);

  Shape shape() const { return {batch, heads, tokens, depth}; }
  bool empty() const { return !batch || !heads || !tokens || !depth; }
  float* row(int64_t item, int64_t head, int64_t token) const {
    return data + item * batch_stride + head * head_stride + token * token_stride;
  }
  Matrix matrix(int64_t item, int64_t head) const { return {row(item, head, 0), token_stride}; }
  HeadView some_heads(int64_t first, int64_t count) const;
};

// Calls `function(item, head, token)` for every row, on the call's threads.
template <typename Function>
void for_each_row(Call& call, const HeadView& view, const Function& function) {
  if (view.empty()) return;
  const auto visit = [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const int64_t item = line / view.tokens, token = line % view.tokens;
      for (int64_t head = 0; head < view.heads; ++head) function(item, head, token);
    }
  };
  parallel_for(call.threads(), view.batch * view.tokens, 8192 / (view.heads * view.depth) + 1,
               visit);
}

// Rotary position embedding, which rotates the first `pairs` pairs of each head's elements.
struct Rotation {
  const float *cosines, *sines;  // Tables of `positions` rows, which are `row_stride` apart.
  int64_t positions, row_stride, pairs;
  bool interleaved;  // Whether a pair's elements are adjacent, and not `pairs` apart.

  // `positions` has one element for each batch item and token. `y` may be `x`.
  void apply(Call& call, const HeadView& x, const int64_t* positions, const HeadView& y) const;
};

}  // namespace ortcore::cpu

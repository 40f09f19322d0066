// What the steps of ai.onnx.ml share: they treat a tensor as rows along its last axis.
#pragma once

#include <algorithm>

#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {

inline int64_t width_of(const Slot& x) { return x.rank() ? x.shape.back() : 1; }

// The stride through a list of `count` values, which has one for each column, or one for all.
inline int64_t stride_over(int64_t count, int64_t width, const char* name) {
  if (count != 1 && count != width) {
    refuse(name, " has ", count, " values, but must have 1 or ", width);
  }
  return count != 1;
}

// Calls `function(row)` for each row of `width` elements, of which there are `size` in all.
template <typename Function>
void for_each_row(Call& call, int64_t size, int64_t width, const Function& function) {
  constexpr int64_t kGrainElements = 4096;
  if (size == 0) return;
  parallel_for(call.threads(), size / width, kGrainElements / width + 1,
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) function(row);
               });
}

}  // namespace ortcore::cpu

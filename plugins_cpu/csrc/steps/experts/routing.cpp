#include "steps/experts/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/elementwise.h"
#include "kernels/normalization.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Writes the positions of the `k` highest logits. A NaN ranks first, so that the result shows it.
void choose(const float* logits, int64_t experts, int64_t k, int64_t* chosen) {
  const auto rank = [&](int64_t i) { return std::isnan(logits[i]) ? INFINITY : logits[i]; };
  for (int64_t expert = 0; expert < experts; ++expert) {
    int64_t at = std::min(expert, k);
    for (; at > 0 && rank(expert) >= rank(chosen[at - 1]); --at) {
      if (at < k) chosen[at] = chosen[at - 1];
    }
    if (at < k) chosen[at] = expert;
  }
}

}  // namespace

Routing::Routing(Call& call, const Slot& logits, const Slot* weights, int64_t k, bool normalize) {
  const int64_t tokens = logits.shape[0], experts = logits.shape[1], count = tokens * k;
  const float *scores = logits.data<float>(), *given = weights ? weights->data<float>() : nullptr;
  int64_t* const chosen = call.scratch<int64_t>(count);
  float* const shares = call.scratch<float>(count);
  float* const scratch = call.scratch<float>(thread_count(call.threads()) * experts);
  const auto route = [&](int64_t begin, int64_t end, int slot) {
    float* probabilities = scratch + slot * experts;
    for (int64_t token = begin; token < end; ++token) {
      const float* row = scores + token * experts;
      choose(row, experts, k, chosen + token * k);
      if (!given) normalization_kernels().softmax_row(row, probabilities, experts, false);
      const float* all = given ? given + token * experts : probabilities;
      float total = 0;
      for (int64_t i = token * k; i < (token + 1) * k; ++i) total += shares[i] = all[chosen[i]];
      if (!normalize || total == 0) continue;
      for (int64_t i = token * k; i < (token + 1) * k; ++i) shares[i] /= total;
    }
  };
  parallel_for(call.threads(), tokens, kCostlyGrain / experts + 1, route);

  // A counting sort. Each expert's entry starts at the end of its group, and moves to its start.
  assignments_ = call.scratch<Assignment>(count);
  starts_ = call.scratch<int64_t>(experts + 1);
  std::fill_n(starts_, experts + 1, 0);
  for (int64_t i = 0; i < count; ++i) ++starts_[chosen[i]];
  std::partial_sum(starts_, starts_ + experts + 1, starts_);
  for (int64_t i = count; i-- > 0;) assignments_[--starts_[chosen[i]]] = {i / k, shares[i]};
}

}  // namespace ortcore::cpu

// Chooses each token's experts, and groups the tokens by expert.
#pragma once

#include <span>

#include "engine/step.h"

namespace ortcore::cpu {

// A token that an expert is given, and the weight of the expert's result in that token's output.
struct Assignment {
  int64_t token;
  float weight;
};

// Lives in the workspace of the call that made it.
class Routing {
 public:
  // Each token goes to the `k` experts with the highest `logits`, which are [tokens, experts], and
  // ties go to the last, as on onnxruntime's CPU. The weights are the logits' softmax, or else
  // `weights`, of that shape.
  // With `normalize`, a token's weights are scaled to sum to one.
  Routing(Call& call, const Slot& logits, const Slot* weights, int64_t k, bool normalize);

  // The tokens are in order.
  std::span<const Assignment> of(int64_t expert) const {
    return {assignments_ + starts_[expert], assignments_ + starts_[expert + 1]};
  }

 private:
  Assignment* assignments_;
  int64_t* starts_;
};

}  // namespace ortcore::cpu

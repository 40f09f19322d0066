// What ONNX's attention operator and onnxruntime's have in common, once their caches are extended.
#pragma once

#include <vector>

#include "steps/attention/cache.h"

namespace ortcore::cpu {

// The stage at which the scores are written out. The numbers are ONNX's.
enum class ScoreStage { Scaled, Capped, Biased, Weights };

struct HeadAttention {
  // For one batch item: how many keys are valid, and the position among them of its first query.
  struct Extent {
    int64_t keys, past;
    int64_t evicted = 0;  // How many columns of the bias come before that of the first key.
    bool operator==(const Extent&) const = default;
  };

  // Checks that Q, K and V match. At first every query sees every key. A scale of 0 means the
  // default.
  HeadAttention(const HeadView& q, const CacheView& k, const CacheView& v, double scale,
                int64_t past);

  // Adds a tensor that broadcasts to [batch, heads, queries, any number of keys] to the scores.
  // The keys past its last column are hidden.
  void set_bias(const Slot& bias);
  // Makes the call's output number `index` the scores of `columns` keys, if it is wanted.
  void write_scores(Call& call, size_t index, ScoreStage stage, int64_t columns);
  // Writes the call's first output, with its heads side by side if `joined`. A query that sees no
  // key gets zeros.
  void run(Call& call, bool joined);

  HeadView q, y, scores;
  CacheView k, v;
  float scale;
  std::vector<Extent> extents;
  // How many keys a query sees before and after its own position; -1 for all.
  int64_t left = -1, right = -1;
  float softcap = 0;
  const float* sinks = nullptr;  // For each head, a score that only adds to softmax's denominator.
  HeadView bias;
  ScoreStage stage = ScoreStage::Scaled;
};

}  // namespace ortcore::cpu

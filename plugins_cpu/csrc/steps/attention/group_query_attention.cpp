// onnxruntime's GroupQueryAttention.
#include <algorithm>
#include <cmath>

#include "kernels/normalization.h"
#include "steps/attention/grouped_cache.h"
#include "steps/attention/head_attention.h"

namespace ortcore::cpu {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,
  kTotalLength,
  kCosines,
  kSines,
  kPositions,
  kScoreBias,
  kSinks,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kQueryLengths,
};

HeadView like(Call& call, const HeadView& x) {
  return HeadView::of("a copy", call.temporary(ElementType::Float32, x.shape()));
}

HeadView normalized(Call& call, const HeadView& x, const Slot& scale, double epsilon) {
  if (scale.size != x.depth) refuse("a norm has ", scale.size, " weights for heads of ", x.depth);
  const float* weights = scale.data<float>();
  const HeadView y = like(call, x);
  for_each_row(call, x, [&](int64_t item, int64_t head, int64_t token) {
    normalization_kernels().normalize_row(x.row(item, head, token), weights, nullptr,
                                          y.row(item, head, token), x.depth,
                                          static_cast<float>(epsilon), false);
  });
  return y;
}

class GroupQueryAttention final : public Step {
 public:
  explicit GroupQueryAttention(const Attributes& attributes)
      : cache_(attributes),
        heads_(attributes.integer("num_heads")),
        shared_heads_(attributes.integer("kv_num_heads")),
        window_(attributes.integer("local_window_size", -1)),
        stage_(attributes.integer("qk_output", 0)),
        scale_(attributes.real("scale", 0)),
        softcap_(attributes.real("softcap", 0)),
        query_epsilon_(attributes.real("q_norm_epsilon", attributes.real("qk_norm_epsilon", 1e-6))),
        key_epsilon_(attributes.real("k_norm_epsilon", attributes.real("qk_norm_epsilon", 1e-6))),
        causal_(attributes.integer("causal", 1)),
        rotary_(attributes.flag("do_rotary")),
        interleaved_(attributes.flag("rotary_interleaved")),
        smooth_(attributes.integer("smooth_softmax", 0) == 1) {
    if (heads_ <= 0 || shared_heads_ <= 0 || heads_ % shared_heads_ != 0) {
      refuse("num_heads, ", heads_, ", is not a positive multiple of kv_num_heads, ",
             shared_heads_);
    }
    if (window_ != -1 && (window_ <= 0 || !causal_)) {
      refuse("local_window_size is ", window_, ", but must be -1, or positive and causal");
    }
    if (stage_ && attributes.flag("sliding_window_cache")) {
      refuse("qk_output cannot be used with sliding_window_cache");
    }
    if (stage_ < 0 || stage_ > 2) refuse("qk_output is ", stage_, ", not 0 to 2");
  }

  void run(Call& call) const override {
    auto [q, k, v] = operands(call);
    const int64_t total = call.input(kTotalLength).integer();
    const Shape lengths = key_counts(call, q, total);
    const std::vector<CacheGrowth> growths = growths_of(call, lengths, q.tokens, total);
    if (call.has_input(kQueryNorm) || call.has_input(kKeyNorm)) {
      q = normalized(call, q, call.input(kQueryNorm), query_epsilon_);
      k = normalized(call, k, call.input(kKeyNorm), key_epsilon_);
    }
    if (rotary_ && !q.empty()) rotate(call, q, k, growths, total);
    const Slot* bias = call.optional_input(kScoreBias);
    if (bias && (bias->rank() != 4 || bias->shape[3] < total)) {
      refuse("an attention bias of shape ", bias->shape, " does not fit ", total, " keys");
    }
    const Slot* sinks = call.optional_input(kSinks);
    if (sinks && sinks->size != heads_) {
      refuse("there are ", sinks->size, " sinks for ", heads_, " heads");
    }
    if (call.has_output(3) && !stage_) refuse("output_qk is wanted, but qk_output is 0");

    const Slot *past_key = call.optional_input(kPastKey),
               *past_value = call.optional_input(kPastValue);
    if (!past_key != !past_value || (past_key && past_key->rank() == 4 && past_value->rank() == 4 &&
                                     past_key->shape[2] != past_value->shape[2])) {
      refuse("past_key and past_value must be given together, and have one length");
    }
    const GroupedCache::Tokens tokens = {growths, lengths, total, call.has_input(kQueryLengths)};
    const CacheView keys =
        cache_.extend(call, 1, past_key, call.optional_input(kKeyScale), k, tokens);
    const CacheView values =
        cache_.extend(call, 2, past_value, call.optional_input(kValueScale), v, tokens);
    HeadAttention task(q, keys, values, scale_, 0);
    for (size_t item = 0; item < task.extents.size(); ++item) {
      const int64_t evicted = cache_.first_position(past_key, tokens, item);
      task.extents[item] = {lengths[item] - evicted, growths[item].kept - evicted, evicted};
    }
    task.left = window_ < 0 ? -1 : window_ - 1;
    task.right = causal_ ? 0 : -1;
    task.softcap = static_cast<float>(softcap_);
    if (sinks) {
      task.sinks = sinks->data<float>();
    } else if (smooth_) {
      float* zeros = call.scratch<float>(heads_);
      std::fill_n(zeros, heads_, 0.f);
      task.sinks = zeros;
    }
    if (bias) task.set_bias(*bias);
    task.write_scores(call, 3, stage_ == 1 ? ScoreStage::Biased : ScoreStage::Weights, total);
    task.run(call, true);
    if (float* scores = task.scores.data) {  // onnxruntime gives 0 for a key that is hidden.
      std::replace(scores, scores + product(task.scores.shape()), -INFINITY, 0.f);
    }
  }

 private:
  struct Operands {
    HeadView q, k, v;
  };

  Operands operands(Call& call) const {
    const auto joined = [&](const char* name, Input index, int64_t heads) {
      const Slot& slot = call.input(index);
      if (slot.rank() != 3) refuse(name, " has ", slot.rank(), " axes where 3 were expected");
      return HeadView::of(name, slot, heads);
    };
    if (!call.has_input(kKey) && !call.has_input(kValue)) {
      const HeadView all =
          joined("QKV", kQuery, checked_add(heads_, checked_multiply(2, shared_heads_)));
      return {all.some_heads(0, heads_), all.some_heads(heads_, shared_heads_),
              all.some_heads(heads_ + shared_heads_, shared_heads_)};
    }
    const HeadView q = joined("Q", kQuery, heads_), k = joined("K", kKey, shared_heads_);
    const HeadView v = joined("V", kValue, shared_heads_);
    if (k.batch != q.batch || v.batch != q.batch || k.tokens != v.tokens ||
        (k.tokens != q.tokens && k.tokens != 0)) {
      refuse("K and V must have Q's batch size, and either its number of tokens or none");
    }
    return {q, k, v};
  }

  static Shape key_counts(Call& call, const HeadView& q, int64_t total) {
    Shape lengths = call.input(kLastPositions).integers();
    if (std::ssize(lengths) != q.batch) {
      refuse("seqlens_k has ", lengths.size(), " elements for a batch of ", q.batch);
    }
    for (int64_t& length : lengths) {
      if (length < 0 || length >= total) {
        refuse("seqlens_k holds ", length, ", but total_sequence_length is ", total);
      }
      ++length;
    }
    return lengths;
  }

  // Unless their lengths are given, only the queries of a first prompt can be padded.
  static std::vector<CacheGrowth> growths_of(Call& call, const Shape& lengths, int64_t tokens,
                                             int64_t total) {
    const bool padded = call.has_input(kQueryLengths);
    const Shape counts =
        padded ? call.input(kQueryLengths).integers() : Shape(lengths.size(), tokens);
    if (counts.size() != lengths.size()) refuse("query_seqlens and seqlens_k differ in size");
    std::vector<CacheGrowth> growths;
    for (size_t item = 0; item < lengths.size(); ++item) {
      const int64_t count = counts[item];
      if (count < 0 || count > (padded ? std::min(tokens, lengths[item]) : total)) {
        refuse(count, " new tokens do not fit ", tokens, " queries and ", lengths[item], " keys");
      }
      growths.push_back({std::max<int64_t>(lengths[item] - count, 0), count});
    }
    return growths;
  }

  void rotate(Call& call, HeadView& q, HeadView& k, std::span<const CacheGrowth> growths,
              int64_t total) const {
    const Slot &cosines = call.input(kCosines), &sines = call.input(kSines);
    if (cosines.rank() != 2 || !(cosines.shape == sines.shape)) {
      refuse("the cosines and the sines must have one shape, of 2 axes");
    }
    const Slot* given = call.optional_input(kPositions);
    // For a first prompt, only the first of the positions is read.
    const bool is_offset = q.tokens == total && !call.has_input(kQueryLengths);
    if (given && (is_offset ? given->size == 0 : !(given->shape == Shape{q.batch, q.tokens}))) {
      refuse("positions of shape ", given->shape, " do not fit ", Shape{q.batch, q.tokens},
             " tokens");
    }
    int64_t* positions = call.scratch<int64_t>(q.batch * q.tokens);
    for (int64_t i = 0; i < q.batch * q.tokens; ++i) {
      const int64_t kept = growths[i / q.tokens].kept, added = growths[i / q.tokens].added;
      const int64_t token = i % q.tokens;
      positions[i] = token >= added ? 0
                     : !given       ? kept + token
                     : is_offset    ? checked_add(*given->data<int64_t>(), token)
                                    : given->data<int64_t>()[i];
    }
    const Rotation rotation = {cosines.data<float>(), sines.data<float>(), cosines.shape[0],
                               cosines.shape[1],      cosines.shape[1],    interleaved_};
    for (HeadView* x : {&q, &k}) {
      const HeadView rotated = like(call, *x);
      rotation.apply(call, *x, positions, rotated);
      *x = rotated;
    }
  }

  GroupedCache cache_;
  int64_t heads_, shared_heads_, window_, stage_;
  double scale_, softcap_, query_epsilon_, key_epsilon_;
  bool causal_, rotary_, interleaved_, smooth_;
};

const Registration kGroupQueryAttention("GroupQueryAttention", make<GroupQueryAttention>);

}  // namespace
}  // namespace ortcore::cpu

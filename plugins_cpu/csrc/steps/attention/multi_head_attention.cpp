// onnxruntime's MultiHeadAttention, to which its other attention operators are also lowered.
#include <algorithm>
#include <cmath>
#include <limits>

#include "steps/attention/head_attention.h"

namespace ortcore::cpu {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kBias,
  kMask,
  kScoreBias,
  kPastKey,
  kPastValue,
  kPastLength,
  kBeams
};

// One of the `parts` that [batch, tokens, heads, parts, depth] holds.
HeadView packed_part(const Slot& slot, int64_t heads, int64_t parts, int64_t index) {
  const Shape& shape = slot.shape;
  if (slot.rank() != 5 || shape[2] != heads || shape[3] != parts) {
    refuse("the shape ", shape, " is not [batch, tokens, ", heads, ", ", parts, ", head size]");
  }
  const Shape strides = strides_of(shape);
  return {const_cast<float*>(slot.data<float>()) + index * shape[4],
          shape[0],
          heads,
          shape[1],
          shape[4],
          strides[0],
          strides[2],
          strides[1]};
}

HeadView with_bias(Call& call, const HeadView& x, const float* bias) {
  const HeadView y = HeadView::of("the sum", call.temporary(ElementType::Float32, x.shape()));
  for_each_row(call, x, [&](int64_t item, int64_t head, int64_t token) {
    const float* from = x.row(item, head, token);
    std::transform(from, from + x.depth, bias + head * x.depth, y.row(item, head, token),
                   std::plus());
  });
  return y;
}

// Beam search does not reorder its caches: `beams`, of [batch, beams, tokens], says which of an
// item's beams holds each past token. Makes `k` and `v` read each token from there.
void follow_beams(Call& call, CacheView& k, CacheView& v, int64_t past, const Slot& beams) {
  const Shape& shape = beams.shape;
  if (beams.rank() != 3 || shape[0] * shape[1] != k.batch || shape[2] < past) {
    refuse("cache_indirection has the shape ", shape, ", which does not fit ", k.batch,
           " beams of ", past, " past tokens");
  }
  const int32_t* sources = beams.data<int32_t>();
  int32_t* distances = call.scratch<int32_t>(k.batch * k.tokens);
  for (int64_t item = 0; item < k.batch; ++item) {
    const int64_t own = item % shape[1];
    for (int64_t token = 0; token < k.tokens; ++token) {
      const int64_t beam = token < past ? sources[item * shape[2] + token] : own;
      if (beam < 0 || beam >= shape[1]) refuse("beam ", beam, " is not among ", shape[1], " beams");
      distances[item * k.tokens + token] = static_cast<int32_t>(beam - own);
    }
  }
  k.rows.first.beams = v.rows.first.beams = distances;
  k.rows.beams_stride = v.rows.beams_stride = k.tokens;
}

// GPT-NeoX's rotary embedding, of the first `width` elements of each head, or of all if that is 0.
void rotate(Call& call, HeadView& q, HeadView& k, int64_t past, int64_t width) {
  const int64_t pairs = (width ? width : q.depth) / 2;
  if (width < 0 || width > q.depth || width % 2 || q.tokens != k.tokens || q.batch != k.batch) {
    refuse(width, " elements cannot be rotated in Q and K, as ", q.shape(), " and ", k.shape());
  }
  if (q.empty()) return;
  float* cosines = call.scratch<float>(2 * q.tokens * pairs);
  float* sines = cosines + q.tokens * pairs;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(10000.0, -double(pair) / pairs);
    for (int64_t token = 0; token < q.tokens; ++token) {
      const double angle = (double(past) + token) * frequency;
      cosines[token * pairs + pair] = std::cos(angle);
      sines[token * pairs + pair] = std::sin(angle);
    }
  }
  int64_t* positions = call.scratch<int64_t>(q.batch * q.tokens);
  for (int64_t n = 0; n < q.batch * q.tokens; ++n) positions[n] = n % q.tokens;
  for (HeadView* x : {&q, &k}) {
    const HeadView y = HeadView::of("the heads", call.temporary(ElementType::Float32, x->shape()));
    Rotation{cosines, sines, q.tokens, pairs, pairs, false}.apply(call, *x, positions, y);
    *x = y;
  }
}

// Overwrites the scores of the keys that `unidirectional` hides. As in onnxruntime, query i sees
// the keys up to `past + i`, and the last query sees them all, even if they outnumber the queries.
void fill_future(Call& call, const HeadView& scores, int64_t past, float value) {
  for_each_row(call, scores, [&](int64_t item, int64_t head, int64_t query) {
    if (query + 1 == scores.tokens) return;
    float* row = scores.row(item, head, query);
    std::fill(row + std::min(past + query + 1, scores.depth), row + scores.depth, value);
  });
}

// With `stacked`, the cache is one tensor of keys and values, in the places of the keys' cache.
class MultiHeadAttention final : public Step {
 public:
  explicit MultiHeadAttention(const Attributes& attributes)
      : heads_(attributes.integer("num_heads")),
        scale_(attributes.real("scale", 0)),
        hidden_(static_cast<float>(attributes.real("mask_filter_value", -10000))),
        causal_(attributes.flag("unidirectional")),
        stacked_(attributes.flag("stacked")),
        rotates_(attributes.flag("do_rotary")),
        rotated_width_(attributes.integer("rotary_embedding_dim", 0)) {
    if (heads_ <= 0) refuse("num_heads is ", heads_, ", not a positive number");
  }

  void run(Call& call) const override {
    auto [q, new_keys, new_values] = operands(call);
    const int64_t fresh = new_keys.tokens;
    if (rotates_) rotate(call, q, new_keys, stated_past(call), rotated_width_);
    auto [k, v, past] = extend_caches(call, new_keys, new_values);
    k.tokens = v.tokens = past + fresh;
    if (const Slot* beams = call.optional_input(kBeams); beams && past > 0) {
      follow_beams(call, k, v, past, *beams);
    }
    HeadAttention task(q, k, v, scale_, past);
    if (const Slot* bias = call.optional_input(kScoreBias)) {
      if (bias->rank() != 4 || bias->shape[3] != k.tokens) {
        refuse("an attention bias of shape ", bias->shape, " does not fit ", k.tokens, " keys");
      }
      task.set_bias(*bias);
    }
    if (call.has_input(kMask) && !q.empty()) {
      const Slot* mask = additive_mask(call, call.input(kMask), task);
      if (mask) add_mask(call, *mask, task);
    }
    const bool causal = causal_ && q.tokens > 1 && !q.empty();
    if (causal && fresh <= q.tokens) {
      task.right = 0;
    } else if (causal) {
      Slot& mask = call.temporary(ElementType::Float32, Shape{q.batch, 1, q.tokens, k.tokens});
      std::fill_n(mask.data<float>(), mask.size, 0.f);
      fill_future(call, HeadView::of("the mask", mask), past, -INFINITY);
      add_mask(call, mask, task);
    }
    task.write_scores(call, 3, ScoreStage::Biased, k.tokens);
    task.run(call, true);
    if (causal) fill_future(call, task.scores, past, std::numeric_limits<float>::lowest());
  }

 private:
  struct Operands {
    HeadView q, k, v;
  };

  struct Caches {
    CacheView k, v;
    int64_t past;  // How many of their tokens come before the new ones.
  };

  Operands operands(Call& call) const {
    const Slot &query = call.input(kQuery), *key = call.optional_input(kKey);
    const bool packed = !call.has_input(kValue);
    if (key && query.rank() != 3) refuse("Q has ", query.rank(), " axes where 3 were expected");
    if (!key && !packed) refuse("V is given without K");
    HeadView q = key ? HeadView::of("Q", query, heads_) : packed_part(query, heads_, 3, 0);
    const auto packed_at = [&](int64_t index) {
      return key ? packed_part(*key, heads_, 2, index) : packed_part(query, heads_, 3, index + 1);
    };
    HeadView k = packed ? packed_at(0) : HeadView::of("K", *key, heads_);
    HeadView v = packed ? packed_at(1) : HeadView::of("V", call.input(kValue), heads_);
    if (k.batch != v.batch || k.tokens != v.tokens) {
      refuse("K, as ", k.shape(), ", and V, as ", v.shape(), ", do not have the same tokens");
    }
    if (const Slot* bias = call.optional_input(kBias)) {
      const int64_t size = checked_multiply(heads_, q.depth + k.depth + v.depth);
      if (bias->size != size) refuse("the bias has ", bias->size, " elements, not ", size);
      const float* terms = bias->data<float>();
      q = with_bias(call, q, terms);
      // Otherwise they come from an earlier call, which added the bias.
      if (!key || key->rank() != 4) {
        k = with_bias(call, k, terms + heads_ * q.depth);
        v = with_bias(call, v, terms + heads_ * (q.depth + k.depth));
      }
    }
    return {q, k, v};
  }

  // `extend_caches` checks it.
  static int64_t stated_past(Call& call) {
    const Slot* past = call.optional_input(kPastKey);
    if (!past || past->rank() < 2) return 0;
    return call.has_input(kPastLength) ? call.input(kPastLength).integer()
                                       : past->shape[past->rank() - 2];
  }

  // Returns K or V of a cache that has them both.
  static CacheView half_of(const Slot& both, int index) {
    return CacheView::dense(both.bytes + index * both.nbytes() / 2, float_format(both.type),
                            both.shape.from(1));
  }

  Caches extend_caches(Call& call, const HeadView& k, const HeadView& v) const {
    const Slot *past = call.optional_input(kPastKey), *past_value = call.optional_input(kPastValue);
    CacheView past_k, past_v;
    if (past && stacked_) {
      if (past->rank() != 5 || past->shape[0] != 2) {
        refuse("past has the shape ", past->shape, ", not [2, batch, heads, tokens, head size]");
      }
      past_k = half_of(*past, 0);
      past_v = half_of(*past, 1);
    } else if (past || past_value) {
      past_k = CacheView::of("past_key", call.input(kPastKey));
      past_v = CacheView::of("past_value", call.input(kPastValue));
      if (past_k.tokens != past_v.tokens) refuse("past_key and past_value differ in length");
    } else if (!call.has_output(1) && !call.has_output(2)) {
      return {k, v, 0};
    }
    const bool has_room = past && call.has_input(kPastLength);
    const CacheGrowth growth = {has_room ? call.input(kPastLength).integer() : past_k.tokens,
                                k.tokens};
    const int64_t tokens = checked_add(past_k.tokens, has_room ? 0 : k.tokens);
    const Shape k_shape = {k.batch, heads_, tokens, k.depth};
    const Shape v_shape = {k.batch, heads_, tokens, v.depth};
    Caches present = {{}, {}, growth.kept};
    if (stacked_) {
      if (k.depth != v.depth) refuse("with a cache, the heads of K and V must have one size");
      const Slot& both = present_output(call, 1, past, Shape{2, k.batch, heads_, tokens, k.depth});
      present.k = half_of(both, 0);
      present.v = half_of(both, 1);
    } else {
      present.k = CacheView::of("present_key", present_output(call, 1, past, k_shape));
      present.v = CacheView::of("present_value", present_output(call, 2, past_value, v_shape));
    }
    extend_cache(call, past_k, k, present.k, {&growth, 1});
    extend_cache(call, past_v, v, present.v, {&growth, 1});
    return present;
  }

  // Returns [batch, 1, 1 or queries, keys], or null if the mask hides nothing.
  const Slot* additive_mask(Call& call, const Slot& mask, const HeadAttention& task) const {
    const int64_t batch = task.q.batch, queries = task.q.tokens, keys = task.k.tokens;
    const int32_t* given = mask.data<int32_t>();
    const Shape& shape = mask.shape;
    if (shape == Shape{batch, 1} || shape == Shape{1, 1}) return nullptr;  // The same for all keys.
    const bool has_starts = shape == Shape{2 * batch};
    const bool has_ends = has_starts || shape == Shape{batch} || shape == Shape{3 * batch + 2};
    // A square mask is that of the longest sequence, of which the last queries' rows are wanted.
    const bool square = mask.rank() == 4 && shape == Shape{batch, 1, shape[2], shape[2]} &&
                        shape[2] >= keys && keys >= queries;
    if (!has_ends && !square && !(shape == Shape{batch, keys}) &&
        !(shape == Shape{batch, queries, keys})) {
      refuse("a mask of shape ", shape, " does not fit a batch of ", batch, ", with ", queries,
             " queries and ", keys, " keys");
    }
    const int64_t rows = mask.rank() > 2 ? queries : 1;
    Slot& result = call.temporary(ElementType::Float32, Shape{batch, 1, rows, keys});
    float* to = result.data<float>();
    bool hides = false;
    for (int64_t line = 0; line < batch * rows; ++line) {
      const int64_t item = line / rows, start = has_starts ? given[batch + item] : 0;
      const int64_t first =
          square ? (item * shape[2] + keys - queries + line % rows) * shape[2] : line * keys;
      for (int64_t key = 0; key < keys; ++key) {
        const bool seen = has_ends ? start <= key && key < given[item] : given[first + key] > 0;
        *to++ = seen ? 0 : hidden_;
        hides |= !seen;
      }
    }
    return hides ? &result : nullptr;
  }

  // Adds a mask of [batch, 1, 1 or queries, keys] to whatever bias the task has.
  static void add_mask(Call& call, const Slot& mask, HeadAttention& task) {
    if (!task.bias.data) return task.set_bias(mask);
    const HeadView &bias = task.bias, terms = HeadView::of("the mask", mask);
    const Shape shape = {bias.batch, bias.head_stride ? bias.heads : 1, bias.tokens, bias.depth};
    Slot& result = call.temporary(ElementType::Float32, shape);
    const HeadView y = HeadView::of("the sum", result);
    for_each_row(call, y, [&](int64_t item, int64_t head, int64_t query) {
      const float* from = bias.row(item, head, query);
      std::transform(from, from + y.depth, terms.row(item, 0, terms.tokens > 1 ? query : 0),
                     y.row(item, head, query), std::plus());
    });
    task.set_bias(result);
  }

  int64_t heads_;
  double scale_;
  float hidden_;
  bool causal_, stacked_, rotates_;
  int64_t rotated_width_;
};

const Registration kMultiHeadAttention("MultiHeadAttention", make<MultiHeadAttention>);

}  // namespace
}  // namespace ortcore::cpu

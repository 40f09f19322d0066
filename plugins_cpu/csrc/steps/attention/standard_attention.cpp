// ONNX's Attention and TensorScatter.
#include <algorithm>
#include <cstring>

#include "engine/strided.h"
#include "steps/attention/head_attention.h"

namespace ortcore::cpu {
namespace {

// Returns the call's input `index` after all of `past`, as its output `index` if that is wanted.
CacheView concatenated(Call& call, const char* name, size_t index, int64_t heads,
                       const Slot* past) {
  if (!past && !call.has_output(index)) return CacheView::of(name, call.input(index), heads);
  const HeadView fresh = HeadView::of(name, call.input(index), heads);
  const CacheView old = past ? CacheView::of("the cache", *past) : CacheView{};
  const Shape shape = {fresh.batch, fresh.heads, checked_add(old.tokens, fresh.tokens),
                       fresh.depth};
  const CacheView present = CacheView::of("the cache", present_output(call, index, past, shape));
  const CacheGrowth growth = {old.tokens, fresh.tokens};
  extend_cache(call, old, fresh, present, {&growth, 1});
  return present;
}

// The mask has been made additive.
class StandardAttention final : public Step {
 public:
  explicit StandardAttention(const Attributes& attributes)
      : heads_(attributes.integer("q_num_heads", 0)),
        shared_heads_(attributes.integer("kv_num_heads", 0)),
        left_(attributes.integer("left_window_size", -1)),
        right_(attributes.integer("right_window_size", -1)),
        stage_(attributes.integer("qk_matmul_output_mode", 0)),
        scale_(attributes.real("scale", 0)),
        softcap_(attributes.real("softcap", 0)),
        zero_scale_(attributes.has("scale") && scale_ == 0) {
    if (left_ < -1 || right_ < -1) {
      refuse("the window sizes ", left_, " and ", right_, " must be -1 or more");
    }
    if (stage_ < 0 || stage_ > 3) refuse("qk_matmul_output_mode is ", stage_, ", not 0 to 3");
    if (attributes.flag("is_causal")) right_ = 0;
  }

  void run(Call& call) const override {
    const Slot *past_key = call.optional_input(4), *past_value = call.optional_input(5);
    const Slot* lengths = call.optional_input(6);
    if (!past_key != !past_value) refuse("past_key and past_value must be given together");
    if (past_key && lengths) refuse("nonpad_kv_seqlen cannot be given with past_key");
    const HeadView q = HeadView::of("Q", call.input(0), heads_);
    const CacheView k = concatenated(call, "K", 1, shared_heads_, past_key);
    const CacheView v = concatenated(call, "V", 2, shared_heads_, past_value);

    HeadAttention task(q, k, v, scale_, past_key ? past_key->shape[2] : 0);
    if (zero_scale_) task.scale = 0;
    task.left = left_;
    task.right = right_;
    task.softcap = static_cast<float>(softcap_);
    if (lengths) hide_padding(task, lengths->integers());
    if (const Slot* mask = call.optional_input(3)) {
      if (mask->rank() == 0 || mask->shape.back() > k.tokens) {
        refuse("a mask of shape ", mask->shape, " does not fit ", k.tokens, " keys");
      }
      task.set_bias(*mask);
    }
    task.write_scores(call, 3, static_cast<ScoreStage>(stage_), k.tokens);
    task.run(call, call.input(0).rank() == 3);
  }

 private:
  static void hide_padding(HeadAttention& task, const Shape& lengths) {
    if (std::ssize(lengths) != task.q.batch) {
      refuse("nonpad_kv_seqlen has ", lengths.size(), " elements for a batch of ", task.q.batch);
    }
    for (size_t item = 0; item < task.extents.size(); ++item) {
      if (lengths[item] < 0 || lengths[item] > task.k.tokens) {
        refuse("nonpad_kv_seqlen holds ", lengths[item], ", but there are ", task.k.tokens,
               " keys");
      }
      task.extents[item] = {lengths[item], lengths[item] - task.q.tokens};
    }
  }

  int64_t heads_, shared_heads_, left_, right_, stage_;
  double scale_, softcap_;
  bool zero_scale_;
};

class TensorScatter final : public Step {
 public:
  explicit TensorScatter(const Attributes& attributes)
      : axis_(attributes.integer("axis")),
        circular_(attributes.choice("mode", {"linear", "circular"})) {}

  void run(Call& call) const override {
    const Slot &cache = call.input(0), &update = call.input(1);
    update.require(cache.type);
    const size_t axis = checked_axis(axis_, cache.rank());
    if (axis == 0) refuse("the axis cannot be that of the batch");
    const int64_t batch = cache.shape[0], capacity = cache.shape[axis];
    Shape expected = cache.shape;
    if (update.rank() == cache.rank()) expected[axis] = std::min(capacity, update.shape[axis]);
    if (!(update.shape == expected)) {
      refuse("an update of shape ", update.shape, " does not fit a cache of shape ", cache.shape);
    }
    const int64_t count = update.shape[axis];
    const Shape starts = call.has_input(2) ? call.input(2).integers() : Shape{};
    if (call.has_input(2) && std::ssize(starts) != batch) {
      refuse("write_indices has ", starts.size(), " elements for a batch of ", batch);
    }
    for (int64_t start : starts) {
      if (!circular_ && (start < 0 || start > capacity - count)) {
        refuse(count, " tokens from position ", start, " do not fit in a cache for ", capacity);
      }
    }

    Slot& y = call.output_in_place(0, cache, cache.shape);
    if (y.bytes != cache.bytes) copy_bytes(y.bytes, cache.bytes, cache.nbytes(), call.threads());
    if (update.size == 0) return;
    const int64_t lines = product(cache.shape.between(1, axis));
    const int64_t nbytes = product(cache.shape.from(axis + 1)) * cache.width();
    for (int64_t line = 0; line < batch * lines; ++line) {
      const int64_t start =
          starts.empty() ? 0 : (starts[line / lines] % capacity + capacity) % capacity;
      const int64_t unwrapped = std::min(count, capacity - start);
      const std::byte* from = update.bytes + line * count * nbytes;
      std::byte* to = y.bytes + line * capacity * nbytes;
      std::memcpy(to + start * nbytes, from, unwrapped * nbytes);
      std::memcpy(to, from + unwrapped * nbytes, (count - unwrapped) * nbytes);
    }
  }

 private:
  int64_t axis_;
  bool circular_;
};

const Registration kAttention("Attention", make<StandardAttention>);
const Registration kTensorScatter("TensorScatter", make<TensorScatter>);

}  // namespace
}  // namespace ortcore::cpu

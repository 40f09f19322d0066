// The node `ortcore.Attention`, which ortcore_providers' attention rewrite defines.
#include "math/attention.h"

#include "engine/step.h"
#include "engine/strided.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// An operand as [batch, heads, tokens, depth], with its heads either apart or side by side.
struct Heads {
  Heads(const char* name, const Slot& slot, int64_t head_size) {
    const Shape& shape = slot.shape;
    const size_t rank = head_size ? 3 : 4;
    if (slot.rank() != rank)
      refuse(name, " has ", slot.rank(), " axes where ", rank, " were expected");
    if (head_size && shape[2] % head_size != 0) {
      refuse("the last axis of ", name, " is not a multiple of the head size, ", head_size);
    }
    batch = shape[0];
    heads = head_size ? shape[2] / head_size : shape[1];
    tokens = shape[rank - 2];
    depth = head_size ? head_size : shape[3];
    matrix = {slot.data<float>(), shape.back()};
    strides = {batch == 1 ? 0 : product(shape.from(1)), heads == 1  ? 0
                                                        : head_size ? depth
                                                                    : tokens * depth};
  }

  int64_t batch, heads, tokens, depth;
  Matrix matrix;
  HeadStrides strides;
};

// A mask's axis `back`, counted from the last, may broadcast the scores of a single query or key.
const Slot& stretched(Call& call, size_t index, size_t back) {
  const Slot &x = call.input(index), *mask = call.optional_input(3);
  if (!mask || mask->rank() <= back || x.rank() < 2 || x.shape[x.rank() - 2] != 1) return x;
  const int64_t tokens = mask->shape[mask->rank() - 1 - back];
  if (tokens == 1) return x;
  Shape shape = x.shape;
  shape[x.rank() - 2] = tokens;
  Slot& y = call.temporary(x.type, shape);
  if (y.size == 0) return y;
  gather_strided(y.bytes, x.bytes, x.width(), shape, broadcast_strides(x.shape, x.rank()),
                 call.threads());
  return y;
}

// Inputs: Q, K, V, and an optional additive mask. Each head of K and V serves `group` query heads.
class FusedAttention : public Step {
 public:
  explicit FusedAttention(const Attributes& attributes)
      : scale_(static_cast<float>(attributes.real("scale"))),
        zero_nan_(attributes.flag("zero_nan")),
        head_size_(attributes.integer("head_size")),
        value_head_size_(attributes.integer("value_head_size")),
        group_(attributes.integer("group", 1)) {
    if (head_size_ < 0 || value_head_size_ < 0 || (head_size_ == 0) != (value_head_size_ == 0)) {
      refuse("the head sizes ", head_size_, " and ", value_head_size_,
             " must both be positive or both 0");
    }
  }

  void run(Call& call) const override {
    const Heads q("Q", stretched(call, 0, 1), head_size_);
    const Heads k("K", stretched(call, 1, 0), head_size_);
    const Heads v("V", call.input(2), value_head_size_);
    if (q.depth != k.depth) refuse("Q's heads have size ", q.depth, ", but K's have ", k.depth);
    if (k.tokens != v.tokens) refuse("K has ", k.tokens, " tokens, but V has ", v.tokens);
    Shape scores = broadcast_shapes(Shape{q.batch, q.heads},
                                    Shape{k.batch, checked_multiply(k.heads, group_)});
    scores = broadcast_shapes(scores, Shape{v.batch, checked_multiply(v.heads, group_)});
    scores.append(Shape{q.tokens, k.tokens});

    Attention attention = {
        .first = {q.tokens, k.tokens, q.depth, v.depth, q.matrix, k.matrix, v.matrix},
        .group = group_,
        .q = q.strides,
        .k = k.strides,
        .v = v.strides};
    if (const Slot* mask = call.optional_input(3)) {
      scores = broadcast_shapes(scores, mask->shape);
      if (scores.size() != 4 || scores[2] != q.tokens || scores[3] != k.tokens) {
        refuse("a mask of shape ", mask->shape, " does not fit ", q.tokens, " queries and ",
               k.tokens, " keys");
      }
      const Shape strides = broadcast_strides(mask->shape, 4);
      attention.mask = {strides[0], strides[1]};
      attention.first.mask = {mask->data<float>(), strides[2], strides[3]};
    }
    const int64_t batch = attention.batch = scores[0], heads = attention.heads = scores[1];

    Slot& y = call.output(0, ElementType::Float32,
                          head_size_ ? Shape{batch, q.tokens, checked_multiply(heads, v.depth)}
                                     : Shape{batch, heads, q.tokens, v.depth});
    if (y.size == 0) return;
    element_count(Shape{k.tokens, group_, thread_count(call.threads())});  // Bounds the scratch.
    attention.output = Heads("Y", y, value_head_size_).strides;
    attention.first.output = y.data<float>();
    attention.first.output_stride = y.shape.back();
    attention.first.scale = scale_;
    attention.first.zero_nan = zero_nan_;
    attend(attention, call.scratch<float>(attention_scratch_size(attention, call.threads())),
           call.threads());
  }

 private:
  float scale_;
  bool zero_nan_;
  int64_t head_size_, value_head_size_, group_;
};

const Registration kAttention("FusedAttention", make<FusedAttention>);

}  // namespace
}  // namespace ortcore::cpu

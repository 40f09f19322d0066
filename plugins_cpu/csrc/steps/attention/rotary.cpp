// RotaryEmbedding, as ONNX and as onnxruntime define it, and as PyTorch exports it.
#include "steps/attention/heads.h"

namespace ortcore::cpu {
namespace {

// Inputs: X, the cosines, the sines, and optional positions. With `contrib`, the size of a head may
// be left to the tables, those may be wider than is needed, and one position is that of token 0.
class RotaryEmbedding final : public Step {
 public:
  explicit RotaryEmbedding(const Attributes& attributes)
      : heads_(attributes.integer("num_heads", 0)),
        rotated_(attributes.integer("rotary_embedding_dim", 0)),
        interleaved_(attributes.flag("interleaved")),
        contrib_(attributes.flag("contrib")) {
    if (rotated_ < 0 || rotated_ % 2)
      refuse("rotary_embedding_dim is ", rotated_, ", not an even size");
  }

  void run(Call& call) const override {
    const Slot &input = call.input(0), &cosines = call.input(1), &sines = call.input(2);
    const size_t rank = call.has_input(3) ? 2 : 3;
    if (cosines.rank() != rank || !(cosines.shape == sines.shape)) {
      refuse("the cosines and the sines must have one shape, of ", rank, " axes");
    }
    const int64_t angles = cosines.shape.back();
    int64_t heads = input.rank() == 3 ? heads_ : 0;
    if (contrib_ && input.rank() == 3 && !heads && angles) heads = input.shape[2] / 2 / angles;
    const HeadView x = HeadView::of("X", input, heads);
    const int64_t rotated = rotated_ ? rotated_ : contrib_ ? 2 * angles : x.depth;
    if (!contrib_ && rotated != 2 * angles) {
      refuse("there are ", angles, " angles to rotate ", rotated, " elements of a head");
    }
    const Slot& y = call.output_over({&input}, 0, input.type, input.shape);
    if (x.empty()) return;
    const Rotation rotation = {
        cosines.data<float>(), sines.data<float>(), product(cosines.shape.first(rank - 1)), angles,
        rotated / 2,           interleaved_};
    rotation.apply(call, x, positions(call, x), HeadView::of("Y", y, heads));
  }

 private:
  const int64_t* positions(Call& call, const HeadView& x) const {
    const Slot* given = call.optional_input(3);
    const bool is_offset = contrib_ && given && given->rank() < 2;
    const int64_t offset = is_offset ? given->scalar<int64_t>() : 0;
    const Shape shape = is_offset ? Shape{1, x.tokens}
                        : given   ? given->shape
                                  : Shape(call.input(1).shape.first(2));
    const Shape wanted = {x.batch, x.tokens};
    if (shape.size() != 2 || !(broadcast_shapes(shape, wanted) == wanted)) {
      refuse("positions of shape ", shape, " do not fit ", wanted, " tokens");
    }
    const Shape strides = broadcast_strides(shape, 2);
    const int64_t* listed = given && !is_offset ? given->data<int64_t>() : nullptr;
    int64_t* result = call.scratch<int64_t>(x.batch * x.tokens);
    for (int64_t i = 0; i < x.batch * x.tokens; ++i) {
      const int64_t index = i / x.tokens * strides[0] + i % x.tokens * strides[1];
      result[i] = listed ? listed[index] : checked_add(offset, index);
    }
    return result;
  }

  int64_t heads_, rotated_;
  bool interleaved_, contrib_;
};

// x * cosines + concat(-second half of x, first half of x) * sines, all of four axes that
// broadcast. With `swapped`, the middle axes of x change places first.
class RotateHalves final : public Step {
 public:
  explicit RotateHalves(const Attributes& attributes) : swapped_(attributes.flag("swapped")) {}

  void run(Call& call) const override {
    const Slot &x = call.input(0), &cosines = call.input(1), &sines = call.input(2);
    if (x.rank() != 4 || cosines.rank() != 4 || sines.rank() != 4 || x.shape[3] % 2 ||
        cosines.shape[3] != x.shape[3] || sines.shape[3] != x.shape[3]) {
      refuse("the operands must have 4 axes, the last of one even size");
    }
    Shape shape = x.shape;
    HeadView from = broadcast_view(x);
    if (swapped_) std::swap(shape[1], shape[2]), std::swap(from.head_stride, from.token_stride);
    shape = broadcast_shapes(shape, broadcast_shapes(cosines.shape, sines.shape));
    const HeadView y = HeadView::of("Y", call.output(0, x.type, shape));
    const HeadView all_cosines = broadcast_view(cosines), all_sines = broadcast_view(sines);
    const int64_t half = y.depth / 2;
    for_each_row(call, y, [&](int64_t item, int64_t head, int64_t token) {
      const float *a = from.row(item, head, token), *c = all_cosines.row(item, head, token);
      const float* s = all_sines.row(item, head, token);
      float* to = y.row(item, head, token);
      for (int64_t i = 0; i < half; ++i) to[i] = a[i] * c[i] - a[half + i] * s[i];
      for (int64_t i = half; i < 2 * half; ++i) to[i] = a[i] * c[i] + a[i - half] * s[i];
    });
  }

 private:
  static HeadView broadcast_view(const Slot& slot) {
    const Shape strides = broadcast_strides(slot.shape, 4);
    return {.data = const_cast<float*>(slot.data<float>()),
            .batch_stride = strides[0],
            .head_stride = strides[1],
            .token_stride = strides[2]};
  }

  bool swapped_;
};

const Registration kRotateHalves("RotateHalves", make<RotateHalves>);
const Registration kRotaryEmbedding("RotaryEmbedding", make<RotaryEmbedding>);

}  // namespace
}  // namespace ortcore::cpu

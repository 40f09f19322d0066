// RotaryEmbedding, as ONNX and as onnxruntime define it.
#include "steps/heads.h"

namespace ortcore::cpu {
namespace {

// Inputs: X, the cosines, the sines, and optional positions. With `contrib`, the size of a head may
// be left to the tables, those may be wider than is needed, and one position is that of token 0.
class RotaryEmbedding final : public Step {
 public:
  explicit RotaryEmbedding(const Attributes& attributes)
      : heads_(attributes.integer("num_heads", 0)),
        turned_(attributes.integer("rotary_embedding_dim", 0)),
        interleaved_(attributes.flag("interleaved")),
        contrib_(attributes.flag("contrib")) {
    if (turned_ < 0 || turned_ % 2)
      refuse("rotary_embedding_dim is ", turned_, ", not an even size");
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
    const int64_t turned = turned_ ? turned_ : contrib_ ? 2 * angles : x.depth;
    if (!contrib_ && turned != 2 * angles) {
      refuse("there are ", angles, " angles to turn ", turned, " elements of a head");
    }
    const Slot& y = call.output_over({&input}, 0, input.type, input.shape);
    if (x.empty()) return;
    const Rotation rotation = {cosines.data<float>(),
                               sines.data<float>(),
                               product(cosines.shape.first(rank - 1)),
                               angles,
                               turned / 2,
                               interleaved_};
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

  int64_t heads_, turned_;
  bool interleaved_, contrib_;
};

const Registration kRotaryEmbedding("RotaryEmbedding", make<RotaryEmbedding>);

}  // namespace
}  // namespace ortcore::cpu

// DepthToSpace and SpaceToDepth, in their input's layout.
#include <algorithm>

#include "engine/step.h"
#include "engine/strided.h"

namespace ortcore::cpu {
namespace {

template <bool kToSpace>
class Blocks final : public Step {
 public:
  explicit Blocks(const Attributes& attributes)
      : side_(attributes.integer("blocksize")),
        depth_first_(attributes.choice("mode", {"CRD", "DCR"})) {
    if (side_ < 1) refuse("blocksize is ", side_, " where a positive number was expected");
  }

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    if (x.rank() != 4) refuse("the input has rank ", x.rank(), " where 4 was expected");
    const int64_t area = checked_multiply(side_, side_);
    Shape shape = x.shape;
    for (size_t axis = 1; axis < 4; ++axis) {
      const int64_t factor = axis == 1 ? area : side_;
      if ((axis == 1) != kToSpace) {
        shape[axis] = checked_multiply(shape[axis], factor);
      } else if (shape[axis] % factor == 0) {
        shape[axis] /= factor;
      } else {
        refuse("axis ", axis, " has ", shape[axis], " elements, which ", factor,
               " does not divide");
      }
    }
    Slot& y = call.output(0, x.type, shape, x.layout);
    if (y.size == 0) return;

    // Both are seen as [batch, channel, row, row in the block, column, column in the block].
    const Slot &deep = kToSpace ? x : y, &wide = kToSpace ? y : x;
    const Shape d = deep.strides(), w = wide.strides();
    const int64_t channels = wide.shape[1];
    const int64_t channel = d[1] * (depth_first_ ? 1 : area);
    const int64_t within = d[1] * (depth_first_ ? channels : 1);
    Shape sizes{deep.shape[0], channels, deep.shape[2], side_, deep.shape[3], side_};
    Shape deep_strides{d[0], channel, d[2], within * side_, d[3], within};
    Shape wide_strides{w[0], w[1], w[2] * side_, w[2], w[3] * side_, w[3]};
    for (Shape* list : {&sizes, &deep_strides, &wide_strides}) {
      // The copy is fastest with a long axis last.
      if (x.layout == Layout::ChannelsLast) {
        std::rotate(list->begin() + 1, list->begin() + 2, list->end());
      } else {
        std::swap((*list)[4], (*list)[5]);
      }
    }
    copy_strided(y.bytes, kToSpace ? wide_strides : deep_strides, x.bytes,
                 kToSpace ? deep_strides : wide_strides, x.width(), sizes, call.threads());
  }

 private:
  int64_t side_;
  bool depth_first_;
};

const Registration kDepthToSpace("DepthToSpace", make<Blocks<true>>);
const Registration kSpaceToDepth("SpaceToDepth", make<Blocks<false>>);

}  // namespace
}  // namespace ortcore::cpu

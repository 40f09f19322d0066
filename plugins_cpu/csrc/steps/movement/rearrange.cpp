// Transpose, Slice, Expand and Tile: each reads one tensor at other strides.
#include <algorithm>

#include "engine/step.h"
#include "engine/strided.h"

namespace ortcore::cpu {
namespace {

bool is_row_major(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
  }
  return true;
}

// Makes output 0 the elements of `x` at `strides` from `offset`.
void read_at(Call& call, const Slot& x, const Shape& shape, const Shape& strides,
             int64_t offset = 0) {
  const int64_t size = element_count(shape);
  // A small part is copied, so that it does not keep the whole alive.
  if (size && size >= x.size / 4 && is_row_major(shape, strides)) {
    return call.view(0, x, shape, offset);
  }
  Slot& y = call.output(0, x.type, shape);
  if (size == 0) return;
  gather_strided(y.bytes, x.bytes + offset * x.width(), x.width(), shape, strides, call.threads());
}

class Transpose final : public Step {
 public:
  explicit Transpose(const Attributes& attributes)
      : reverses_(!attributes.has("perm")),
        order_(checked_axes(attributes.integers("perm"), attributes.integers("perm").size())) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    if (!reverses_ && order_.size() != x.rank()) {
      refuse("perm is ", order_, ", but the input has rank ", x.rank());
    }
    const Shape from = x.strides();
    Shape shape, strides;
    for (size_t axis = 0; axis < x.rank(); ++axis) {
      const size_t source = reverses_ ? x.rank() - 1 - axis : order_[axis];
      shape.push_back(x.shape[source]);
      strides.push_back(from[source]);
    }
    // Moving an image's channels to the front only changes the layout tag, since convolutions read
    // channels-last.
    Slot image = x;
    image.shape = shape;
    image.layout = Layout::ChannelsLast;
    if (x.rank() > 3 && !is_row_major(shape, strides) && image.strides() == strides) {
      return call.pass(0, image);
    }
    read_at(call, x, shape, strides);
  }

 private:
  bool reverses_;
  Shape order_;
};

void slice(Call& call) {
  const Slot& x = call.input(0);
  const Shape starts = call.input(1).integers(), ends = call.input(2).integers();
  const Shape steps = call.has_input(4) ? call.input(4).integers() : Shape(starts.size(), 1);
  Shape axes;
  if (call.has_input(3)) {
    axes = call.input(3).integers();
  } else {
    while (axes.size() < starts.size()) axes.push_back(axes.size());
  }
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    refuse("starts ", starts, ", ends ", ends, ", axes ", axes, " and steps ", steps,
           " differ in length");
  }
  axes = checked_axes(axes, x.rank());
  Shape shape = x.shape, strides = strides_of(x.shape);
  int64_t offset = 0;
  for (size_t index = 0; index < axes.size(); ++index) {
    const int64_t axis = axes[index], size = x.shape[axis];
    if (steps[index] == 0) refuse("a step is zero");
    if (size == 0) continue;
    const int64_t step = std::clamp(steps[index], -size, size), backwards = step < 0;
    const auto place = [=](int64_t given, int64_t lowest) {
      return std::clamp(given < 0 ? given + size : given, lowest, size - backwards);
    };
    const int64_t start = place(starts[index], 0), end = place(ends[index], -backwards);
    const int64_t distance = backwards ? start - end : end - start;
    shape[axis] = distance > 0 ? (distance - 1) / std::abs(step) + 1 : 0;
    offset += start * strides[axis];
    strides[axis] *= step;
  }
  read_at(call, x, shape, strides, offset);
}

void expand(Call& call) {
  const Slot& x = call.input(0);
  const Shape shape = broadcast_shapes(x.shape, call.input(1).integers());
  read_at(call, x, shape, broadcast_strides(x.shape, shape.size()));
}

void tile(Call& call) {
  const Slot& x = call.input(0);
  const Shape repeats = call.input(1).integers(), from = strides_of(x.shape);
  if (repeats.size() != x.rank() || std::ranges::any_of(repeats, [](auto n) { return n < 0; })) {
    refuse("repeats is ", repeats, ", but must hold a count for each of ", x.rank(), " axes");
  }
  Shape shape, paired_shape, paired_strides;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(checked_multiply(repeats[axis], x.shape[axis]));
    paired_shape.append(Shape{repeats[axis], x.shape[axis]});
    paired_strides.append(Shape{0, from[axis]});
  }
  Slot& y = call.output(0, x.type, shape);
  if (y.size == 0) return;
  gather_strided(y.bytes, x.bytes, x.width(), paired_shape, paired_strides, call.threads());
}

const Registration kTranspose("Transpose", make<Transpose>);
const Registration kSlice("Slice", slice);
const Registration kExpand("Expand", expand);
const Registration kTile("Tile", tile);

}  // namespace
}  // namespace ortcore::cpu

// Pad. A negative pad crops first, and what is left is what the other modes repeat.
#include <algorithm>

#include "engine/step.h"
#include "engine/strided.h"

namespace ortcore::cpu {
namespace {

class Pad final : public Step {
 public:
  explicit Pad(const Attributes& attributes)
      : mode_(Mode(attributes.choice("mode", {"constant", "edge", "reflect", "wrap"}))) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    const size_t rank = x.rank(), width = x.width();
    const Shape pads = pads_of_every_axis(call, rank), from_strides = x.strides();
    Shape shape, kept, before;
    int64_t skipped = 0;
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t size = x.shape[axis], front = pads[axis], back = pads[rank + axis];
      shape.push_back(checked_add(checked_add(size, front), back));
      if (shape.back() < 0)
        refuse("the pads ", pads, " crop more than the shape ", x.shape, " has");
      const auto cropped = [=](int64_t pad) { return -std::clamp<int64_t>(pad, -size, 0); };
      kept.push_back(std::max<int64_t>(size - cropped(front) - cropped(back), 0));
      before.push_back(std::clamp<int64_t>(front, 0, shape.back()));
      skipped += cropped(front) * from_strides[axis];
    }
    Slot& y = call.output(0, x.type, shape, x.layout);
    if (y.size == 0) return;
    if (product(kept) == 0) {
      if (mode_ != Mode::Constant) refuse("there is no element to pad with");
      return fill(y.bytes, constant(call), width, y.size, call.threads());
    }

    // The filled box grows one axis at a time, so that each copy takes in the corners before it.
    const Shape strides = y.strides();
    std::byte* corner = y.bytes;
    for (size_t axis = 0; axis < rank; ++axis) corner += before[axis] * strides[axis] * width;
    copy_box(call, corner, strides, x.bytes + skipped * width, from_strides, kept);
    for (size_t axis = rank; axis-- > 0;) {
      const int64_t step = strides[axis] * width;
      const int64_t after = shape[axis] - before[axis] - kept[axis];
      extend(call, corner, kept, strides, axis, -1, before[axis]);
      extend(call, corner + (kept[axis] - 1) * step, kept, strides, axis, 1, after);
      corner -= before[axis] * step;
      kept[axis] = shape[axis];
    }
  }

 private:
  enum class Mode { Constant, Edge, Reflect, Wrap };

  static Shape pads_of_every_axis(Call& call, size_t rank) {
    const Shape given = call.input(1).integers();
    const Shape axes = call.has_input(3) ? checked_axes(call.input(3).integers(), rank) : Shape();
    const size_t count = call.has_input(3) ? axes.size() : rank;
    if (given.size() != 2 * count)
      refuse("pads is ", given, ", but must hold ", 2 * count, " sizes");
    if (!call.has_input(3)) return given;
    Shape pads(2 * rank, 0);
    for (size_t index = 0; index < count; ++index) {
      pads[axes[index]] = given[index];
      pads[rank + axes[index]] = given[count + index];
    }
    return pads;
  }

  static const std::byte* constant(Call& call) {
    alignas(16) static constexpr std::byte kZero[16] = {};
    const Slot* value = call.optional_input(2);
    if (!value || value->size == 0) return kZero;
    value->require(call.input_in_any_layout(0).type);
    value->require_one_element();
    return value->bytes;
  }

  // Goes through the axes in the order that they have in memory.
  static void copy_box(Call& call, std::byte* to, Shape to_strides, const std::byte* from,
                       Shape from_strides, Shape box) {
    const Slot& x = call.input_in_any_layout(0);
    if (x.layout == Layout::ChannelsLast && x.rank() > 2) {
      for (Shape* axes : {&to_strides, &from_strides, &box}) {
        std::rotate(axes->begin() + 1, axes->begin() + 2, axes->end());
      }
    }
    copy_strided(to, to_strides, from, from_strides, x.width(), box, call.threads());
  }

  // Adds `count` layers to `box`, beyond its face at `edge`, going in `direction` along `axis`.
  void extend(Call& call, std::byte* edge, Shape box, const Shape& strides, size_t axis,
              int64_t direction, int64_t count) const {
    const size_t width = call.input_in_any_layout(0).width();
    const int64_t size = box[axis], stride = direction * strides[axis], step = stride * width;
    const Mode mode = mode_ != Mode::Constant && size == 1 ? Mode::Edge : mode_;
    while (count > 0) {
      const int64_t most = mode == Mode::Wrap ? size : mode == Mode::Reflect ? size - 1 : count;
      const int64_t layers = box[axis] = std::min(count, most);
      // Every copy runs forwards through the target, from its lowest layer.
      const int64_t lowest = direction > 0 ? 1 : layers;
      Shape from_strides = strides;
      const std::byte* from = edge;
      if (mode == Mode::Constant) {
        from = constant(call);
        from_strides = Shape(box.size(), 0);
      } else if (mode == Mode::Edge) {
        from_strides[axis] = 0;
      } else if (mode == Mode::Reflect) {
        from -= lowest * step;
        from_strides[axis] = -strides[axis];
      } else {
        from += (lowest - size) * step;
      }
      copy_box(call, edge + lowest * step, strides, from, from_strides, box);
      edge += layers * step;
      count -= layers;
    }
  }

  Mode mode_;
};

const Registration kPad("Pad", make<Pad>);

}  // namespace
}  // namespace ortcore::cpu

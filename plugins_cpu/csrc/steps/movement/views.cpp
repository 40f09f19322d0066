// Operators that read a tensor's shape, or reshape it without copying.
#include <algorithm>

#include "engine/step.h"

namespace ortcore::cpu {
namespace {

void identity(Call& call) { call.pass(0, call.input_as_is(0)); }

class ShapeOf final : public Step {
 public:
  explicit ShapeOf(const Attributes& attributes)
      : start_(attributes.integer("start", 0)), end_(attributes.integer("end", INT64_MAX)) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    const int64_t rank = x.rank();
    const auto clamp = [=](int64_t axis) {
      return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
    };
    const int64_t start = clamp(start_), count = std::max<int64_t>(clamp(end_) - start, 0);
    int64_t* sizes = call.output(0, ElementType::Int64, {&count, 1}).data<int64_t>();
    for (int64_t axis = 0; axis < count; ++axis) sizes[axis] = x.shape[start + axis];
  }

 private:
  int64_t start_, end_;
};

void size(Call& call) {
  *call.output(0, ElementType::Int64, {}).data<int64_t>() = call.input_in_any_layout(0).size;
}

class Reshape final : public Step {
 public:
  explicit Reshape(const Attributes& attributes) : allow_zero_(attributes.flag("allowzero")) {}

  void run(Call& call) const override {
    const Slot &x = call.input(0), &asked = call.input(1);
    Shape shape = asked.integers();
    int64_t* inferred = nullptr;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 0 && !allow_zero_) {
        if (axis >= x.rank()) mismatch(x, asked);
        shape[axis] = x.shape[axis];
      } else if (shape[axis] < 0) {
        if (inferred || shape[axis] != -1) mismatch(x, asked);
        *(inferred = &shape[axis]) = 1;
      }
    }
    int64_t known = element_count(shape);
    if (inferred) {
      if (known == 0 && allow_zero_) mismatch(x, asked);
      *inferred = known ? x.size / known : inferred_when_empty(x.shape, shape);
      known *= *inferred;
    }
    if (known != x.size) mismatch(x, asked);
    call.view(0, x, shape);
  }

 private:
  // Any size would do. An empty batch gets the one that it would have if it were not empty.
  static int64_t inferred_when_empty(Shape from, Shape to) {
    std::ranges::replace(from, 0, 1);
    std::ranges::replace(to, 0, 1);
    return product(from) / product(to);
  }

  [[noreturn]] static void mismatch(const Slot& x, const Slot& asked) {
    refuse("a tensor of shape ", x.shape, " cannot be reshaped to ", asked.integers());
  }

  bool allow_zero_;
};

class Flatten final : public Step {
 public:
  explicit Flatten(const Attributes& attributes) : axis_(attributes.integer("axis", 1)) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const size_t axis = axis_ == int64_t(x.rank()) ? x.rank() : checked_axis(axis_, x.rank());
    call.view(0, x, Shape{product(x.shape.first(axis)), product(x.shape.from(axis))});
  }

 private:
  int64_t axis_;
};

void squeeze(Call& call) {
  const Slot& x = call.input(0);
  Shape dropped(x.rank(), 0), shape;
  if (call.has_input(1)) {
    for (int64_t given : call.input(1).integers()) {
      const size_t axis = checked_axis(given, x.rank());
      if (x.shape[axis] != 1) refuse("axis ", given, " has size ", x.shape[axis], ", not 1");
      dropped[axis] = true;
    }
  }
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (call.has_input(1) ? !dropped[axis] : x.shape[axis] != 1) shape.push_back(x.shape[axis]);
  }
  call.view(0, x, shape);
}

void unsqueeze(Call& call) {
  const Slot& x = call.input(0);
  const Shape axes = call.input(1).integers();
  Shape shape(x.rank() + axes.size(), 0);
  for (int64_t given : axes) {
    if (shape[checked_axis(given, shape.size())]++) refuse("the axes ", axes, " repeat");
  }
  const int64_t* next = x.shape.begin();
  for (int64_t& size : shape) {
    if (size == 0) size = *next++;
  }
  call.view(0, x, shape);
}

const Registration kIdentity("Identity", identity);
const Registration kShape("Shape", make<ShapeOf>);
const Registration kSize("Size", size);
const Registration kReshape("Reshape", make<Reshape>);
const Registration kFlatten("Flatten", make<Flatten>);
const Registration kSqueeze("Squeeze", squeeze);
const Registration kUnsqueeze("Unsqueeze", unsqueeze);

}  // namespace
}  // namespace ortcore::cpu

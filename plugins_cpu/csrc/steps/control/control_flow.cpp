// If, Loop and Scan, over nested step lists.
#include <algorithm>

#include "engine/step_list.h"
#include "engine/strided.h"

namespace ortcore::cpu {
namespace {

class If final : public Step {
 public:
  explicit If(const Attributes& attributes)
      : then_(attributes.body("then_branch")), else_(attributes.body("else_branch")) {
    if (!then_.inputs().empty() || !else_.inputs().empty()) refuse("a branch takes inputs");
  }

  void run(Call& call) const override {
    Frame& frame = call.frame();
    const StepList& branch = call.input(0).scalar<Bool>() ? then_ : else_;
    if (branch.outputs().size() < call.output_count()) refuse("a branch has too few outputs");
    branch.run(frame);
    for (size_t index = 0; index < call.output_count(); ++index) {
      call.pass(index, frame.slots()[branch.outputs()[index]]);
    }
    branch.release_outputs(frame);
  }

 private:
  const StepList &then_, &else_;
};

// The loop-carried values, which each iteration hands to the next.
class State {
 public:
  State(Call& call, size_t first_input, size_t count) : frame_(call.frame()) {
    for (size_t index = 0; index < count; ++index) {
      const Slot& initial = call.input_as_is(first_input + index);
      slots_.push_back(&frame_.temporary());
      frame_.share(*slots_.back(), initial, initial.shape);
    }
  }

  // The body becomes the only holder, so that it can update its state in place.
  void give(const int* body_inputs) {
    for (Slot* slot : slots_) frame_.move(*slot, frame_.slots()[*body_inputs++]);
  }
  void take(const int* body_outputs) {
    for (Slot* slot : slots_) {
      const Slot& result = frame_.slots()[*body_outputs++];
      frame_.share(*slot, result, result.shape);
    }
  }
  void finish(Call& call) {
    for (size_t index = 0; index < slots_.size(); ++index) call.pass(index, *slots_[index]);
  }

 private:
  Frame& frame_;
  SmallVector<Slot*> slots_;
};

// What the model says of a scan output's items. It matters only if the body never runs.
struct ItemType {
  ElementType type;
  Shape shape;
};

std::vector<ItemType> read_item_types(const Attributes& attributes) {
  std::vector<ItemType> items;
  for (int64_t type : attributes.integers("item_types")) {
    const std::string name = "item_shape_" + std::to_string(items.size());
    items.push_back({ElementType(type), Shape(attributes.integers(name))});
  }
  return items;
}

// One scan output: the items so far, stored consecutively in a buffer that grows by doubling.
class Stack {
 public:
  Stack(Frame& frame, const ItemType& declared)
      : frame_(frame), items_(frame.temporary()), item_(declared) {}

  void push(const Slot& item, int64_t expected_count) {
    if (count_ == 0) item_.shape = item.shape;
    item.require(item_.type);
    if (item.shape != item_.shape) {
      refuse("a scan output has the shape ", item.shape, " in iteration ", count_, ", but had ",
             item_.shape, " before");
    }
    const size_t nbytes = item.size * item.width();
    if (count_ == capacity_) {
      capacity_ = std::max(expected_count, 2 * count_);
      Slot& larger = frame_.temporary();
      frame_.allocate(larger, item.type, Shape{capacity_, item.size}, Layout::Plain);
      if (count_) copy_bytes(larger.bytes, items_.bytes, count_ * nbytes, frame_.threads());
      frame_.move(larger, items_);
    }
    copy_bytes(items_.bytes + count_++ * nbytes, item.bytes, nbytes, frame_.threads());
  }

  void finish(Call& call, size_t output, int64_t given_axis = 0, bool reversed = false) const {
    const size_t rank = item_.shape.size() + 1;
    // With no item to look at, the declared rank may be only a guess.
    const bool beyond = count_ == 0 && (given_axis >= int64_t(rank) || given_axis < -int64_t(rank));
    const size_t axis = beyond ? 0 : checked_axis(given_axis, rank);
    const auto with_axis = [=](const Shape& others, int64_t value) {
      Shape result(others.first(axis));
      result.push_back(value);
      result.append(others.from(axis));
      return result;
    };
    const Shape shape = with_axis(item_.shape, count_);
    if (count_ && count_ == capacity_ && axis == 0 && !reversed) {
      return call.view(output, items_, shape);
    }
    Slot& y = call.output(output, item_.type, shape);
    if (y.size == 0) return;
    const int64_t size = product(item_.shape);
    gather_strided(y.bytes, items_.bytes + (reversed ? y.size - size : 0) * y.width(), y.width(),
                   shape, with_axis(strides_of(item_.shape), reversed ? -size : size),
                   call.threads());
  }

 private:
  Frame& frame_;
  Slot& items_;
  ItemType item_;
  int64_t count_ = 0, capacity_ = 0;
};

class Repetition : public Step {
 protected:
  // The body's outputs are `leading` others, the state, and then one item of each scan output.
  Repetition(const Attributes& attributes, size_t leading)
      : body_(attributes.body("body")),
        items_(read_item_types(attributes)),
        state_count_(body_.outputs().size() - leading - items_.size()) {
    if (body_.outputs().size() < leading + items_.size()) refuse("the body has too few outputs");
  }

  // `others` counts the inputs that are not state. A Loop may omit those.
  void check_arity(const Call& call, size_t others) const {
    const size_t expected = others + state_count_;
    if (body_.inputs().size() != expected || call.input_count() > expected ||
        call.output_count() > state_count_ + items_.size()) {
      refuse("the node's inputs and outputs do not match those of its body");
    }
  }

  std::vector<Stack> make_stacks(Frame& frame) const {
    std::vector<Stack> stacks;
    stacks.reserve(items_.size());
    for (const ItemType& item : items_) stacks.emplace_back(frame, item);
    return stacks;
  }

  void collect(Frame& frame, State& state, std::vector<Stack>& stacks, int64_t iterations) const {
    const int* output = body_.outputs().data() + body_.outputs().size() - items_.size();
    state.take(output - state_count_);
    for (Stack& stack : stacks) {
      stack.push(frame.reordered(frame.slots()[*output++], Layout::Plain), iterations);
    }
    body_.release_outputs(frame);
  }

  const StepList& body_;
  const std::vector<ItemType> items_;
  const size_t state_count_;
};

class Loop final : public Repetition {
 public:
  explicit Loop(const Attributes& attributes) : Repetition(attributes, 1) {}

  void run(Call& call) const override {
    // The trip count is only a limit, and exporters often give the largest that there is.
    constexpr int64_t kFirstCapacity = 8;
    check_arity(call, 2);
    Frame& frame = call.frame();
    const int64_t limit = call.has_input(0) ? call.input(0).integer() : INT64_MAX;
    Slot& condition = frame.temporary();
    if (const Slot* given = call.optional_input(1)) {
      frame.share(condition, *given, given->shape);
    } else {
      frame.allocate(condition, ElementType::Bool, {}, Layout::Plain);
      *condition.data<Bool>() = true;
    }
    State state(call, 2, state_count_);
    std::vector<Stack> stacks = make_stacks(frame);
    const size_t lasting = frame.temporary_count();
    for (int64_t iteration = 0; iteration < limit && condition.scalar<Bool>(); ++iteration) {
      call.poll();
      Slot& number = frame.slots()[body_.inputs()[0]];
      frame.allocate(number, ElementType::Int64, {}, Layout::Plain);
      *number.data<int64_t>() = iteration;
      frame.move(condition, frame.slots()[body_.inputs()[1]]);
      state.give(body_.inputs().data() + 2);
      body_.run(frame);
      const Slot& next = frame.slots()[body_.outputs()[0]];
      frame.share(condition, next, next.shape);
      collect(frame, state, stacks, std::min(limit, kFirstCapacity));
      frame.release_temporaries(lasting);
    }
    state.finish(call);
    for (size_t index = 0; index < stacks.size(); ++index) {
      stacks[index].finish(call, state_count_ + index);
    }
  }
};

class Scan final : public Repetition {
 public:
  explicit Scan(const Attributes& attributes)
      : Repetition(attributes, 0),
        scanned_count_(body_.inputs().size() - std::min(state_count_, body_.inputs().size())),
        input_axes_(one_each(attributes, "scan_input_axes", scanned_count_)),
        input_reversed_(one_each(attributes, "scan_input_directions", scanned_count_)),
        output_axes_(one_each(attributes, "scan_output_axes", items_.size())),
        output_reversed_(one_each(attributes, "scan_output_directions", items_.size())) {
    if (scanned_count_ == 0) refuse("it has no input to scan");
  }

  void run(Call& call) const override {
    check_arity(call, scanned_count_);
    Frame& frame = call.frame();
    SmallVector<const Slot*> scanned(scanned_count_, nullptr);
    Shape axes(scanned_count_, 0);
    for (size_t index = 0; index < scanned_count_; ++index) {
      scanned[index] = &call.input(state_count_ + index);
      axes[index] = checked_axis(input_axes_[index], scanned[index]->rank());
      if (scanned[index]->shape[axes[index]] != scanned[0]->shape[axes[0]]) {
        refuse("the scanned inputs have the lengths ", scanned[0]->shape[axes[0]], " and ",
               scanned[index]->shape[axes[index]]);
      }
    }
    const int64_t iterations = scanned[0]->shape[axes[0]];
    State state(call, 0, state_count_);
    std::vector<Stack> stacks = make_stacks(frame);
    const size_t lasting = frame.temporary_count();
    for (int64_t iteration = 0; iteration < iterations; ++iteration) {
      call.poll();
      state.give(body_.inputs().data());
      for (size_t index = 0; index < scanned_count_; ++index) {
        take_item(frame, *scanned[index], axes[index],
                  input_reversed_[index] ? iterations - 1 - iteration : iteration,
                  frame.slots()[body_.inputs()[state_count_ + index]]);
      }
      body_.run(frame);
      collect(frame, state, stacks, iterations);
      frame.release_temporaries(lasting);
    }
    state.finish(call);
    for (size_t index = 0; index < stacks.size(); ++index) {
      stacks[index].finish(call, state_count_ + index, output_axes_[index],
                           output_reversed_[index]);
    }
  }

 private:
  static Shape one_each(const Attributes& attributes, const char* name, size_t count) {
    const Shape given(attributes.integers(name));
    if (given.empty()) return Shape(count, 0);
    if (given.size() != count) refuse(name, " is ", given, ", but must hold ", count, " values");
    return given;
  }

  static void take_item(Frame& frame, const Slot& whole, size_t axis, int64_t index, Slot& item) {
    const auto without_axis = [=](const Shape& all) {
      Shape result(all.first(axis));
      result.append(all.from(axis + 1));
      return result;
    };
    const Shape strides = strides_of(whole.shape);
    frame.allocate(item, whole.type, without_axis(whole.shape), Layout::Plain);
    if (item.size == 0) return;
    gather_strided(item.bytes, whole.bytes + index * strides[axis] * whole.width(), whole.width(),
                   item.shape, without_axis(strides), frame.threads());
  }

  const size_t scanned_count_;
  const Shape input_axes_, input_reversed_, output_axes_, output_reversed_;
};

const Registration kIf("If", make<If>);
const Registration kLoop("Loop", make<Loop>);
const Registration kScan("Scan", make<Scan>);

}  // namespace
}  // namespace ortcore::cpu

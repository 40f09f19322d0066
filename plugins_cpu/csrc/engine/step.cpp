#include "engine/step.h"

#include <algorithm>

#include "engine/frame.h"

namespace ortcore::cpu {
namespace {

constinit const Registration* registrations = nullptr;

class FunctionStep final : public Step {
 public:
  explicit FunctionStep(Registration::Function function) : function_(function) {}
  void run(Call& call) const override { function_(call); }

 private:
  Registration::Function function_;
};

}  // namespace

Registration::Registration(const char* name, Factory factory, Function function)
    : name_(name), factory_(factory), function_(function), next_(registrations) {
  registrations = this;
}
Registration::Registration(const char* name, Factory factory)
    : Registration(name, factory, nullptr) {}
Registration::Registration(const char* name, Function function)
    : Registration(name, nullptr, function) {}

Step* Registration::create(std::string_view name, const Attributes& attributes) {
  const Registration* found = nullptr;
  for (const Registration* entry = registrations; entry; entry = entry->next_) {
    if (entry->name_[0] != name[0] || entry->name_ != name) continue;
    if (found) throw Error(ErrorKind::Fail, "two native steps are named " + std::string(name));
    found = entry;
  }
  if (!found) throw Error(ErrorKind::Fail, "no native step is named " + std::string(name));
  return found->factory_ ? found->factory_(attributes) : new FunctionStep(found->function_);
}

Slot& Call::target(size_t index) {
  if (!has_output(index)) return frame_.temporary();
  Slot& slot = slots_[wiring_.outputs[index]];
  frame_.release(slot);
  return slot;
}

Slot& Call::output(size_t index, ElementType type, Dimensions shape, Layout layout) {
  Slot& slot = target(index);
  const int destination = has_output(index) ? frame_.destination(wiring_.outputs[index]) : kOmitted;
  frame_.allocate(slot, type, shape, layout, destination);
  return slot;
}

Slot& Call::output_over(std::initializer_list<const Slot*> inputs, size_t index, ElementType type,
                        Dimensions shape, Layout layout) {
  if (!has_output(index) || frame_.destination(wiring_.outputs[index]) != kOmitted) {
    return output(index, type, shape, layout);
  }
  for (const Slot* input : inputs) {
    const auto is_input = [&](int last_uses) { return slots_ + last_uses == input; };
    if (input->storage && input->storage->is_sole_workspace() &&
        slot_bits(input->type) == slot_bits(type) && input->size == element_count(shape) &&
        std::any_of(wiring_.last_uses.begin(), wiring_.last_uses.end(), is_input)) {
      Slot& slot = target(index);
      frame_.share(slot, *input, shape);
      slot.type = type;
      slot.layout = layout;
      return slot;
    }
  }
  return output(index, type, shape, layout);
}

Slot& Call::output_in_place(size_t index, const Slot& state, Dimensions shape) {
  const auto is_state = [&](int slot) { return slot != kOmitted && slots_ + slot == &state; };
  const int destination = has_output(index) ? frame_.destination(wiring_.outputs[index]) : kOmitted;
  if (!std::ranges::equal(state.shape, shape) || state.layout != Layout::Plain ||
      std::ranges::none_of(wiring_.last_uses, is_state) ||
      std::ranges::count_if(wiring_.inputs, is_state) != 1 ||
      !frame_.may_overwrite(state, destination)) {
    return output(index, state.type, shape);
  }
  Slot& slot = target(index);
  frame_.share(slot, state, shape);
  return slot;
}

void Call::view(size_t index, const Slot& source, Dimensions shape, int64_t offset) {
  const int64_t size = element_count(shape);
  if (offset < 0 || offset > source.size - size) {
    refuse("the shape ", shape, " does not fit in ", source.size, " elements");
  }
  Slot& slot = target(index);
  frame_.share(slot, source, shape);
  slot.layout = Layout::Plain;
  slot.size = size;
  if (offset) slot.bytes += offset * source.width();
}

void Call::pass(size_t index, const Slot& source) {
  frame_.share(target(index), source, source.shape);
}

Slot& Call::temporary(ElementType type, Dimensions shape, Layout layout) {
  Slot& slot = frame_.temporary();
  frame_.allocate(slot, type, shape, layout);
  return slot;
}

const Slot& Call::reordered(const Slot& slot, Layout layout) {
  return frame_.reordered(slot, layout);
}

void Call::poll() { frame_.poll(); }

}  // namespace ortcore::cpu

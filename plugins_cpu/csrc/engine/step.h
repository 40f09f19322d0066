// The one header that a step's file includes. CONTRIBUTING.md shows how to add a step.
#pragma once

#include "engine/attributes.h"
#include "engine/checks.h"
#include "engine/slot.h"
#include "engine/types.h"

namespace ortcore::cpu {

class Frame;

inline constexpr int kOmitted = -1;

// Which slots a step reads and writes.
struct Wiring {
  std::vector<int> inputs, outputs;
  std::vector<int> last_uses;  // The slots that no later step reads.
};

// One invocation of one step. Only the thread that received it may use it, and never from inside a
// `parallel_for`. The references that it returns are valid until the step ends.
class Call {
 public:
  Call(Frame& frame, Slot* slots, const Wiring& wiring, int threads)
      : frame_(frame), slots_(slots), wiring_(wiring), threads_(threads) {}

  size_t input_count() const { return wiring_.inputs.size(); }
  size_t output_count() const { return wiring_.outputs.size(); }
  bool has_input(size_t index) const {
    return index < input_count() && wiring_.inputs[index] != kOmitted;
  }
  bool has_output(size_t index) const {
    return index < output_count() && wiring_.outputs[index] != kOmitted;
  }

  // Returns a tensor in `layout`, reordering it into workspace if it has another layout.
  const Slot& input(size_t index, Layout layout = Layout::Plain) {
    const Slot& slot = input_as_is(index);
    return slot.layout == layout ? slot : reordered(slot, layout);
  }
  const Slot* optional_input(size_t index) { return has_input(index) ? &input(index) : nullptr; }
  // Returns a tensor in whatever layout it has.
  const Slot& input_in_any_layout(size_t index) {
    const Slot& slot = input_as_is(index);
    return slot.layout == Layout::Opaque ? input(index) : slot;
  }
  // Returns the input as it is, which need not be a tensor.
  const Slot& input_as_is(size_t index) const {
    if (!has_input(index)) refuse("input ", +index, " is missing");
    return slots_[wiring_.inputs[index]];
  }

  // Allocates an uninitialised output, after checking its shape. An omitted output gets scratch.
  Slot& output(size_t index, ElementType type, Dimensions shape, Layout layout = Layout::Plain);
  // The same, but reuses the memory of one of `inputs` if it has the same size and element width,
  // and nothing reads it later. Use it only in steps that read each element before they overwrite
  // it.
  Slot& output_over(std::initializer_list<const Slot*> inputs, size_t index, ElementType type,
                    Dimensions shape, Layout layout = Layout::Plain);
  // Returns a row-major output that is an update of `state`, such as a KV cache. It has the bytes
  // of `state` if they may be overwritten, which `bytes == state.bytes` tells. Otherwise it is
  // uninitialised. Declare the pair with `in_place` when the step is emitted.
  Slot& output_in_place(size_t index, const Slot& state, Dimensions shape);
  // Makes an output a row-major view of a tensor, starting at element `offset`.
  void view(size_t index, const Slot& source, Dimensions shape, int64_t offset = 0);
  // Makes an output an alias of `source`, whatever that holds.
  void pass(size_t index, const Slot& source);

  // Returns uninitialised workspace, aligned to 64 bytes, that lasts until the step ends.
  Slot& temporary(ElementType type, Dimensions shape, Layout layout = Layout::Plain);
  template <typename T>
  T* scratch(int64_t count) {
    const int64_t shape[] = {count, sizeof(T)};
    return reinterpret_cast<T*>(temporary(ElementType::UInt8, shape).bytes);
  }

  // The thread count to pass to `parallel_for`.
  int threads() const { return threads_; }
  // Throws if the run is to stop. The engine does this between steps, and `parallel_for` between
  // items. Any other long loop should too.
  void poll();

  Frame& frame() { return frame_; }

 private:
  const Slot& reordered(const Slot& slot, Layout layout);
  Slot& target(size_t index);

  Frame& frame_;
  Slot* slots_;
  const Wiring& wiring_;
  int threads_;
};

// A step is constructed once from its attributes, and then run by any number of threads at once.
class Step {
 public:
  virtual ~Step() = default;
  virtual void run(Call& call) const = 0;
};

// Names a step for Python's table, when the module loads. Define one at namespace scope:
//   const Registration kPad("Pad", make<Pad>);  // A Step, made from `const Attributes&`.
//   const Registration kTile("Tile", tile);     // A function, where there are no attributes.
class Registration {
 public:
  using Factory = Step* (*)(const Attributes&);
  using Function = void (*)(Call&);

  Registration(const char* name, Factory factory);
  Registration(const char* name, Function function);

  // The caller owns the step.
  static Step* create(std::string_view name, const Attributes& attributes);

 private:
  Registration(const char* name, Factory factory, Function function);

  const char* name_;
  Factory factory_;
  Function function_;
  const Registration* next_;
};

template <typename Derived>
Step* make(const Attributes& attributes) {
  return new Derived(attributes);
}

}  // namespace ortcore::cpu

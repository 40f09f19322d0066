// The state of one run. A program keeps as many frames as it has had concurrent runs.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "engine/step.h"
#include "engine/workspace.h"
#include "ortcore/cancellation.h"
#include "ortcore/tensor.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {

struct StepTiming {
  using Shapes = std::vector<std::optional<std::vector<int64_t>>>;  // Only a tensor has one.

  int step;
  Shapes inputs, outputs;
  int64_t start_ns, end_ns;
};

// What the caller of a run supplies. The bindings derive from it, and keep their own state there.
struct Caller {
  // Runs the process's pending signal handlers, and throws what they raise.
  virtual void handle_signals() = 0;
  // The result may be stored in `spare`, and is then valid until `spare` is next used.
  virtual std::string_view utf8(Text text, std::string& spare) const = 0;
  // Replaces each string with one in upper or lower case, by Unicode's default rules.
  virtual void change_case(std::span<Text> texts, bool to_upper) = 0;

  BufferSource* arena = nullptr;
  const Cancellation* cancellation = nullptr;
  SmallVector<const Tensor*> bound_outputs;  // Empty, or one for each output.
  std::vector<StepTiming>* timings = nullptr;

 protected:
  ~Caller() = default;
};

class Frame final : public StopCheck {
 public:
  // `destinations` gives, for each slot, the partition's output that its bytes will become.
  Frame(const std::vector<int>& destinations, size_t output_count, int threads);

  void open(Caller& caller);
  // Returns all workspace to the arena. After a failure, it first clears every slot.
  void close(bool failed);

  Caller& caller() { return *caller_; }
  int threads() const { return threads_; }
  Slot* slots() { return slots_.data(); }
  int destination(int slot) const { return destinations_[slot]; }

  // These fill an empty slot.
  void allocate(Slot& slot, ElementType type, Dimensions shape, Layout layout,
                int destination = kOmitted);
  void share(Slot& slot, const Slot& source, Dimensions shape) {
    if (source.storage) ++source.storage->users;
    slot.type = source.type;
    slot.layout = source.layout;
    slot.size = source.size;
    slot.bytes = source.bytes;
    slot.storage = source.storage;
    slot.shape.assign(shape);
  }
  void hold_weight(Slot& slot, ElementType type, Dimensions shape, std::byte* bytes);
  void hold_input(Slot& slot, const Tensor& tensor);
  // If the caller has bound `output` to the memory of the input in `slot`, makes that memory the
  // output's. Until the input's last reader has run, only `Call::output_in_place` can write it.
  void alias(Slot& slot, int output);
  void hold_object(Slot& slot, Opaque object);

  void release(Slot& slot) {
    if (!slot.storage) return;
    workspace_.release(slot.storage);
    slot.storage = nullptr;
  }
  // Whether the last reader of `slot` may overwrite it with a result that goes to `destination`.
  bool may_overwrite(const Slot& slot, int destination) const;
  // Replaces the content of `to` with that of `from`.
  void move(Slot& from, Slot& to);

  // Returns an empty slot that is released when the current step ends.
  Slot& temporary();
  size_t temporary_count() const { return temporary_count_; }
  void release_temporaries(size_t kept) {
    while (temporary_count_ > kept) release(temporaries_[--temporary_count_].slot);
  }
  const Slot& reordered(const Slot& slot, Layout layout);

  // Makes a numeric tensor row-major, in a buffer of its own that is not workspace.
  void settle_output(Slot& slot, int index);
  Opaque keeper(const Slot& slot) const;

  // Throws if `terminate` is set, or if a signal handler raises.
  void poll() override;

 private:
  struct Temporary {
    Slot slot;
    const Slot* original;  // Set if `slot` is the same tensor in another layout.
  };

  Storage* allocate_output(int index, ElementType type, Dimensions shape, bool exact);

  const std::vector<int>& destinations_;
  const int threads_;
  std::vector<Slot> slots_;
  std::deque<Temporary> temporaries_;
  size_t temporary_count_ = 0;
  std::vector<char> bound_in_use_;
  // For each output, the memory that it shares with an input, or null. The frame is one user.
  std::vector<Storage*> aliased_;
  Workspace workspace_;
  Caller* caller_ = nullptr;
  int64_t next_signal_check_ns_ = 0;
};

}  // namespace ortcore::cpu

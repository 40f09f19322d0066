#include "engine/step_list.h"

#include <time.h>

#include <unordered_set>

namespace ortcore::cpu {
namespace {

int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

std::string describe(const Slot& slot) {
  if (slot.layout == Layout::Opaque) return "not a tensor";
  return name_of(slot.type) + to_string(slot.shape);
}

[[noreturn]] void blame(const StepList::Entry& entry, const Slot* slots, const Error& error) {
  constexpr size_t kMostListed = 12;
  std::string inputs;
  for (size_t index = 0; index < entry.wiring.inputs.size() && index < kMostListed; ++index) {
    const int slot = entry.wiring.inputs[index];
    inputs += index ? ", " : " (inputs: ";
    inputs += slot == kOmitted ? "omitted" : describe(slots[slot]);
  }
  if (!inputs.empty()) inputs += entry.wiring.inputs.size() > kMostListed ? ", ...)" : ")";
  std::string message = entry.label + inputs + " failed: " + error.what();
  if (message.back() != '.') message += '.';
  throw Error(error.kind(), message);
}

StepTiming::Shapes shapes_of(const std::vector<int>& operands, const Slot* slots) {
  StepTiming::Shapes shapes(operands.size());
  for (size_t index = 0; index < operands.size(); ++index) {
    if (operands[index] == kOmitted) continue;
    const Slot& slot = slots[operands[index]];
    if (slot.layout != Layout::Opaque) shapes[index].emplace(slot.shape.begin(), slot.shape.end());
  }
  return shapes;
}

void run_step(const StepList::Entry& entry, Frame& frame) {
  Call call(frame, frame.slots(), entry.wiring, frame.threads());
  try {
    entry.step->run(call);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Cancelled) throw;
    blame(entry, frame.slots(), error);
  }
}

// Not inlined, to keep it out of the loop of a run that is not profiled.
[[gnu::noinline]] void run_profiled_step(const StepList::Entry& entry, Frame& frame) {
  StepTiming::Shapes inputs = shapes_of(entry.wiring.inputs, frame.slots());
  const int64_t start_ns = now_ns();
  run_step(entry, frame);
  const int64_t end_ns = now_ns();
  frame.caller().timings->push_back({entry.id, std::move(inputs),
                                     shapes_of(entry.wiring.outputs, frame.slots()), start_ns,
                                     end_ns});
}

}  // namespace

StepList::StepList(std::vector<Entry> entries, std::vector<int> inputs, std::vector<int> outputs)
    : entries_(std::move(entries)), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
  std::unordered_set<int> own(inputs_.begin(), inputs_.end()), seen = {kOmitted};
  for (const Entry& entry : entries_) {
    own.insert(entry.wiring.outputs.begin(), entry.wiring.outputs.end());
  }
  const auto note_last_uses = [&](const std::vector<int>& slots, std::vector<int>& last_uses) {
    for (int slot : slots) {
      if (seen.insert(slot).second) (own.contains(slot) ? last_uses : captures_).push_back(slot);
    }
  };
  note_last_uses(outputs_, own_outputs_);
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    note_last_uses(entry->wiring.outputs, entry->wiring.last_uses);
    note_last_uses(entry->wiring.inputs, entry->wiring.last_uses);
    note_last_uses(entry->captures, entry->wiring.last_uses);
  }
  note_last_uses(inputs_, unread_inputs_);
}

void StepList::run(Frame& frame) const {
  const StopScope scope(&frame);
  Slot* const slots = frame.slots();
  const bool is_profiled = frame.caller().timings != nullptr;
  const size_t outer_temporaries = frame.temporary_count();
  for (int slot : unread_inputs_) frame.release(slots[slot]);
  for (const Entry& entry : entries_) {
    frame.poll();
    if (is_profiled) {
      run_profiled_step(entry, frame);
    } else {
      run_step(entry, frame);
    }
    frame.release_temporaries(outer_temporaries);
    for (int slot : entry.wiring.last_uses) frame.release(slots[slot]);
  }
}

void StepList::release_outputs(Frame& frame) const {
  for (int slot : own_outputs_) frame.release(frame.slots()[slot]);
}

}  // namespace ortcore::cpu

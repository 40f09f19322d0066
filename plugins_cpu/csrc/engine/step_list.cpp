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
  std::vector<StepTiming>* const timings = frame.caller().timings;
  const size_t outer_temporaries = frame.temporary_count();
  for (int slot : unread_inputs_) frame.release(slots[slot]);
  for (const Entry& entry : entries_) {
    frame.poll();
    const int64_t start_ns = timings ? now_ns() : 0;
    Call call(frame, slots, entry.wiring, frame.threads());
    try {
      entry.step->run(call);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::Cancelled) throw;
      blame(entry, slots, error);
    }
    frame.release_temporaries(outer_temporaries);
    for (int slot : entry.wiring.last_uses) frame.release(slots[slot]);
    if (timings) timings->push_back({entry.id, start_ns, now_ns()});
  }
}

void StepList::release_outputs(Frame& frame) const {
  for (int slot : own_outputs_) frame.release(frame.slots()[slot]);
}

}  // namespace ortcore::cpu

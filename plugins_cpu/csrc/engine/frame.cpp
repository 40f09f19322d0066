#include "engine/frame.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "engine/strided.h"

namespace ortcore::cpu {
namespace {

using Kind = Storage::Kind;

// Checking takes the GIL, which can cost a whole switch interval (5 ms) in a busy process.
constexpr int64_t kSignalIntervalNs = 100'000'000;

void describe(Slot& slot, ElementType type, Dimensions shape, Layout layout) {
  slot.size = element_count(shape);
  slot.type = type;
  slot.layout = layout;
  slot.shape.assign(shape);
}

void attach(Slot& slot, Storage* storage) {
  slot.storage = storage;
  slot.bytes = storage->bytes;
}

// Whether both layouts put the elements in the same order.
bool order_is_moot(const Slot& slot) {
  return slot.rank() < 3 || slot.shape[1] == 1 || product(slot.shape.from(2)) == 1;
}

void copy_elements(const Slot& from, Slot& to, int threads) {
  if (from.layout == to.layout || order_is_moot(from)) {
    return copy_bytes(to.bytes, from.bytes, from.nbytes(), threads);
  }
  int64_t rows = from.shape[1], columns = product(from.shape.from(2));
  if (from.layout == Layout::ChannelsLast) std::swap(rows, columns);
  gather_strided(to.bytes, from.bytes, from.width(), Shape{from.shape[0], columns, rows},
                 Shape{rows * columns, 1, columns}, threads);
}

}  // namespace

Frame::Frame(const std::vector<int>& destinations, size_t output_count, int threads)
    : destinations_(destinations),
      threads_(threads),
      slots_(destinations.size()),
      bound_in_use_(output_count),
      aliased_(output_count) {}

void Frame::open(Caller& caller) {
  caller_ = &caller;
  workspace_.open(*caller.arena);
  if (!caller.bound_outputs.empty()) std::fill(bound_in_use_.begin(), bound_in_use_.end(), false);
  next_signal_check_ns_ = coarse_now_ns() + kSignalIntervalNs;
}

void Frame::close(bool failed) {
  release_temporaries(0);
  if (failed) {
    for (Slot& slot : slots_) release(slot);
  }
  for (Storage*& storage : aliased_) {
    if (storage) workspace_.release(std::exchange(storage, nullptr));
  }
  workspace_.close();
}

void Frame::poll() {
  const Cancellation* cancellation = caller_->cancellation;
  if (cancellation && cancellation->requested.load(std::memory_order_relaxed)) {
    throw Error(ErrorKind::Cancelled, "The run was stopped: RunOptions.terminate is set.");
  }
  if (coarse_now_ns() < next_signal_check_ns_) return;
  if (syscall(SYS_gettid) == getpid()) caller_->handle_signals();
  next_signal_check_ns_ = coarse_now_ns() + kSignalIntervalNs;
}

// A step whose result reaches an output through views knows its size, but not its final shape.
Storage* Frame::allocate_output(int index, ElementType type, Dimensions shape, bool exact) {
  const size_t nbytes = byte_count(type, shape);
  const Tensor* bound = caller_->bound_outputs.empty() ? nullptr : caller_->bound_outputs[index];
  Storage* const aliased = aliased_[index];
  const bool in_use = aliased ? aliased->users > 1 : bound_in_use_[index];
  if (bound && !in_use && bound->element_type == type && bound->buffer->host &&
      !bound->buffer->read_only && bound->buffer->nbytes == nbytes &&
      (!exact || std::ranges::equal(bound->shape, shape))) {
    if (aliased) {
      ++aliased->users;
      return aliased;
    }
    bound_in_use_[index] = true;
    return workspace_.adopt(Kind::Output, bound->buffer, index);
  }
  auto buffer = caller_->arena->allocate(nbytes, Lifetime::Lasting, kNoStream);
  return workspace_.adopt(Kind::Output, std::move(buffer), index);
}

void Frame::allocate(Slot& slot, ElementType type, Dimensions shape, Layout layout,
                     int destination) {
  describe(slot, type, shape, layout);
  if (layout == Layout::ChannelsLast && destination != kOmitted && !order_is_moot(slot)) {
    destination = kOmitted;
  }
  attach(slot, destination == kOmitted || type == ElementType::String
                   ? workspace_.allocate(slot.nbytes())
                   : allocate_output(destination, type, shape, false));
}

void Frame::hold_weight(Slot& slot, ElementType type, Dimensions shape, std::byte* bytes) {
  alignas(64) static std::byte nothing[1];
  describe(slot, type, shape, Layout::Plain);
  slot.bytes = bytes ? bytes : nothing;
}

void Frame::hold_input(Slot& slot, const Tensor& tensor) {
  describe(slot, tensor.element_type, tensor.shape, Layout::Plain);
  if (slot.size && !tensor.buffer->host) {
    refuse("The CPU provider was given a tensor in memory that the host cannot address.");
  }
  attach(slot, workspace_.adopt(Kind::Input, tensor.buffer));
}

void Frame::alias(Slot& slot, int output) {
  const Tensor* bound = caller_->bound_outputs.empty() ? nullptr : caller_->bound_outputs[output];
  if (!bound || slot.layout == Layout::Opaque || !slot.size || bound->buffer->host != slot.bytes) {
    return;
  }
  release(slot);
  attach(slot, workspace_.adopt(Kind::Output, bound->buffer, output));
  aliased_[output] = slot.storage;
  ++slot.storage->users;
}

bool Frame::may_overwrite(const Slot& slot, int destination) const {
  const Storage* storage = slot.storage;
  if (!storage) return false;
  if (storage->kind != Kind::Output) return destination == kOmitted && storage->is_sole_workspace();
  return storage == aliased_[storage->index] && storage->users == 2 &&
         (destination == kOmitted || destination == storage->index);
}

void Frame::hold_object(Slot& slot, Opaque object) {
  describe(slot, ElementType::Undefined, {}, Layout::Opaque);
  attach(slot, workspace_.adopt(std::move(object)));
}

void Frame::move(Slot& from, Slot& to) {
  release(to);
  share(to, from, from.shape);
  release(from);
}

Slot& Frame::temporary() {
  if (temporary_count_ == temporaries_.size()) temporaries_.emplace_back();
  Temporary& entry = temporaries_[temporary_count_++];
  entry.original = nullptr;
  return entry.slot;
}

const Slot& Frame::reordered(const Slot& slot, Layout layout) {
  if (slot.layout == Layout::Opaque) refuse("an operand is not a tensor");
  if (slot.layout == layout) return slot;
  for (size_t index = 0; index < temporary_count_; ++index) {
    const Temporary& entry = temporaries_[index];
    if (entry.original == &slot && entry.slot.layout == layout) return entry.slot;
  }
  Slot& result = temporary();
  if (order_is_moot(slot)) {
    share(result, slot, slot.shape);
    result.layout = layout;
  } else {
    allocate(result, slot.type, slot.shape, layout);
    copy_elements(slot, result, threads_);
  }
  temporaries_[temporary_count_ - 1].original = &slot;
  return result;
}

void Frame::settle_output(Slot& slot, int index) {
  if (slot.layout == Layout::Opaque || slot.type == ElementType::String) return;
  if (const Storage* storage = slot.storage; storage && storage->buffer) {
    const Tensor* bound = caller_->bound_outputs.empty() ? nullptr : caller_->bound_outputs[index];
    const bool misfit =
        bound && bound->buffer == storage->buffer && !std::ranges::equal(bound->shape, slot.shape);
    const bool its_own = storage->kind == Kind::Output && storage->index == index && !misfit;
    if ((its_own || storage->kind == Kind::Input) && storage->buffer->nbytes == slot.nbytes() &&
        (slot.layout == Layout::Plain || order_is_moot(slot))) {
      return;
    }
  }
  Slot& result = temporary();
  describe(result, slot.type, slot.shape, Layout::Plain);
  attach(result, allocate_output(index, slot.type, slot.shape, true));
  copy_elements(slot, result, threads_);
  move(result, slot);
}

Opaque Frame::keeper(const Slot& slot) const {
  return slot.storage ? workspace_.keeper(*slot.storage) : nullptr;
}

}  // namespace ortcore::cpu

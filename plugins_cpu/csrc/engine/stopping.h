// `Call::poll` for the threads of a `parallel_for` whose items can take long.
#pragma once

#include <atomic>
#include <exception>

#include "engine/frame.h"

namespace ortcore::cpu {

class Stopping {
 public:
  explicit Stopping(Call& call) : call_(call), cancellation_(call.frame().caller().cancellation) {}

  // Throws if the run is to stop. Only slot 0, the caller's thread, can handle signals. The others
  // then throw the same as it did, so it does not matter whose exception is first.
  void poll(int slot) {
    if (slot != 0) {
      if (stopped_.load(std::memory_order_acquire)) std::rethrow_exception(cause_);
      if (cancellation_ && cancellation_->requested.load(std::memory_order_relaxed)) {
        throw Error(ErrorKind::Cancelled, "The run was stopped: RunOptions.terminate is set.");
      }
      return;
    }
    try {
      call_.poll();
    } catch (...) {
      cause_ = std::current_exception();
      stopped_.store(true, std::memory_order_release);
      throw;
    }
  }

 private:
  Call& call_;
  const Cancellation* cancellation_;
  std::exception_ptr cause_;
  std::atomic<bool> stopped_ = false;
};

}  // namespace ortcore::cpu

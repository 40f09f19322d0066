// The flag behind RunOptions.terminate.
#pragma once

#include <atomic>

namespace ortcore {

// Set by any thread, and polled by a run between its steps.
struct Cancellation {
  std::atomic<bool> requested = false;
};

}  // namespace ortcore

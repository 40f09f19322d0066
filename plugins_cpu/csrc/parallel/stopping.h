// How long-running native code notices that its run has been told to stop.
//
// A run installs a `StopCheck` on its thread, and every `parallel_for` consults it between pieces
// of the loop. So a kernel needs no code for this unless a single item of its loop can take long.
#pragma once

#include <time.h>

#include <cstdint>

namespace ortcore::cpu {

class StopCheck {
 public:
  // Throws if the work is to stop. Only the thread that installed the check calls it.
  virtual void poll() = 0;

 protected:
  ~StopCheck() = default;
};

// Installs a check on this thread until the end of the scope. Null turns checking off.
class StopScope {
 public:
  explicit StopScope(StopCheck* check);
  ~StopScope();
  StopScope(const StopScope&) = delete;
  StopScope& operator=(const StopScope&) = delete;

 private:
  StopCheck* previous_;
};

// Polls this thread's check, if it has one. It may be called from the body of a `parallel_for`.
void check_stop();

// Advances every few milliseconds. It takes a few nanoseconds to read; the precise clock, twenty.
inline int64_t coarse_now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace ortcore::cpu

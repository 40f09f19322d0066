// Runs one thread's part of a loop in pieces of a few milliseconds, and polls between them.
#pragma once

#include <algorithm>

#include "parallel/parallel_for.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {

// A grain may take a microsecond or a millisecond, so the size of a piece adapts: it doubles while
// the coarse clock has not ticked, and halves when it has.
class PacedLoop {
 public:
  PacedLoop(LoopBody body, int64_t grain, int slot)
      : body_(body), grain_(std::max<int64_t>(grain, 1)), slot_(slot) {}

  void run(int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t size = std::min(grains_ * grain_, end - begin);
      body_(begin, begin + size, slot_);
      begin += size;
      if (const int64_t now = coarse_now_ns(); now != last_poll_ns_) {
        check_stop();
        last_poll_ns_ = now;
        grains_ = std::max<int64_t>(grains_ / 2, 1);
      } else if (begin < end && grains_ < kMostGrains) {
        grains_ *= 2;
      }
    }
  }

 private:
  // Limits the delay when cheap items are followed by costly ones.
  static constexpr int64_t kMostGrains = 256;

  const LoopBody body_;
  const int64_t grain_;
  const int slot_;
  int64_t grains_ = 1;
  int64_t last_poll_ns_ = coarse_now_ns();
};

}  // namespace ortcore::cpu

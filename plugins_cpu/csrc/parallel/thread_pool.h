// The pool behind `parallel_for`.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "parallel/float_mode.h"
#include "parallel/parallel_for.h"
#include "parallel/processors.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {

// Runs one loop at a time. The caller works too, and waits only for workers that have joined the
// loop, so one that is asleep or descheduled delays nothing. Workers start when first needed.
class ThreadPool final : private StopCheck {
 public:
  // `size` counts the caller. Workers get `affinity`, whichever thread happens to start them.
  explicit ThreadPool(int size, const Affinity& affinity = Affinity::of_process());
  ~ThreadPool();

  int size() const { return size_; }

  // See `parallel_for`. `count` and `threads` are positive.
  void run(int threads, int64_t count, int64_t grain, LoopBody body);

 private:
  static constexpr int kLine = 128;  // Two cache lines, as processors fetch them in pairs.

  struct alignas(kLine) Slot {
    // The chunks left in this thread's share: the first in the low half, the end in the high.
    std::atomic<uint64_t> share = 0;
    alignas(kLine) std::atomic<bool> asleep = false;
    std::mutex mutex;
    std::condition_variable wakeup;
    std::thread thread;
  };

  struct Loop {
    const LoopBody* body = nullptr;
    int64_t count = 0;
    int64_t grain = 0;
    int64_t chunk_size = 0;
    int threads = 0;
    FloatMode mode = 0;
  };

  int start_workers(int threads);
  void wake(Slot& slot);
  void serve(int slot);
  bool join_loop(int slot, uint32_t& last_loop);
  void work(int slot) noexcept;
  void wait_for_workers();
  void fail() noexcept;
  void poll() override;

  const int size_;
  const Affinity affinity_;
  const std::unique_ptr<Slot[]> slots_;
  std::atomic<bool> stopping_ = false;

  // From the top: the loop's number (32 bits), how many slots may join it, which is zero once it
  // is closed (16 bits), and how many workers are inside it (16 bits).
  alignas(kLine) std::atomic<uint64_t> state_ = 0;
  Loop loop_;

  alignas(kLine) std::atomic<bool> busy_ = false;  // Its holder owns the next two members.
  int started_ = 1;
  uint32_t loop_number_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace ortcore::cpu

// Parallel loops on the process's single thread pool.
#pragma once

#include <cstdint>
#include <type_traits>

namespace ortcore::cpu {

// The most threads that a loop asking for `threads` gets: at least one, and no more than the
// process's affinity and cgroup quota allow. Zero asks for all.
int thread_count(int threads);

// A borrowed callable, taking (begin, end) or (begin, end, slot).
class LoopBody {
 public:
  template <typename Function>
  explicit LoopBody(const Function* function)
      : function_(function), call_([](const void* erased, int64_t begin, int64_t end, int slot) {
          const auto& typed = *static_cast<const Function*>(erased);
          if constexpr (std::is_invocable_v<const Function&, int64_t, int64_t, int>) {
            typed(begin, end, slot);
          } else {
            typed(begin, end);
          }
        }) {}

  void operator()(int64_t begin, int64_t end, int slot) const {
    call_(function_, begin, end, slot);
  }

 private:
  const void* function_;
  void (*call_)(const void*, int64_t, int64_t, int);
};

void run_loop(int threads, int64_t count, int64_t grain, LoopBody body);

// Calls `function(begin, end)` on disjoint ranges that cover [0, count). Each begins at a multiple
// of `grain`, which should be worth a microsecond or more. `function` may take a third argument,
// a slot below `thread_count(threads)` that no other thread of this loop has, to pick scratch by.
//
// Each thread starts on its own contiguous share, so successive loops find their data in the same
// core's cache, and then helps the others. A nested or concurrent loop runs on its caller alone.
// Workers use the caller's floating-point mode, and the first exception is rethrown here.
//
// Any loop, even on one thread, may end early by throwing what the caller's `StopCheck` throws.
template <typename Function>
void parallel_for(int threads, int64_t count, int64_t grain, const Function& function) {
  if (count <= 0) return;
  const LoopBody body(&function);
  if (count <= grain) return body(0, count, 0);
  run_loop(threads, count, grain, body);
}

}  // namespace ortcore::cpu

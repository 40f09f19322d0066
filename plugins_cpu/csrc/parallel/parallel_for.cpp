#include "parallel/parallel_for.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "parallel/paced_loop.h"
#include "parallel/processors.h"
#include "parallel/thread_pool.h"

namespace ortcore::cpu {
namespace {

// Never destroyed: other threads may still be inside a loop while the process exits.
std::atomic<ThreadPool*> current_pool = nullptr;

// A forked child has none of the workers, and the old pool may be mid-loop, so it is abandoned.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { current_pool.store(nullptr); });

// Takes no lock, because a fork could leave one held for ever.
ThreadPool& process_pool() {
  ThreadPool* pool = current_pool.load(std::memory_order_acquire);
  if (pool) return *pool;
  const Affinity affinity = Affinity::of_process();
  auto fresh = std::make_unique<ThreadPool>(usable_processors(affinity), affinity);
  return current_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace

int thread_count(int threads) {
  if (threads == 1) return 1;
  const int size = process_pool().size();
  return threads <= 0 ? size : std::min(threads, size);
}

void run_loop(int threads, int64_t count, int64_t grain, LoopBody body) {
  if (threads == 1) return PacedLoop(body, grain, 0).run(0, count);
  process_pool().run(thread_count(threads), count, grain, body);
}

}  // namespace ortcore::cpu

#include "parallel/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "parallel/paced_loop.h"
#include "parallel/prefetch.h"

namespace ortcore::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the serial steps of a run and the Python between two runs.
constexpr auto kSpinTime = std::chrono::microseconds(500);
// A thread that falls behind holds up the loop by one chunk at most.
constexpr int64_t kChunksPerThread = 64;

constexpr uint64_t kField = 0xffff;
constexpr int kSlotsShift = 16, kNumberShift = 32;
constexpr uint64_t kEndUnit = uint64_t{1} << 32;

// Unwinds a worker from a loop that has already failed elsewhere.
struct Abandoned {};

int64_t divide_up(int64_t a, int64_t b) { return (a - 1) / b + 1; }

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Yields now and then, in case the thread being awaited needs this very core.
template <typename Condition>
bool spin_until(Condition condition) {
  IdlePrefetch& prefetch = idle_prefetch;
  for (Clock::time_point deadline{};; std::this_thread::yield()) {
    for (int attempt = 0; attempt < 512; ++attempt, relax()) {
      if (condition()) return true;
      prefetch.advance();
    }
    const auto now = Clock::now();
    if (deadline == Clock::time_point{}) deadline = now + kSpinTime;
    if (now >= deadline) return false;
  }
}

// Takes the first chunk of a thread's own share. Returns its index, or -1.
int64_t take_chunk(std::atomic<uint64_t>& share) {
  uint64_t seen = share.load(std::memory_order_relaxed);
  while (seen % kEndUnit != seen / kEndUnit) {
    if (share.compare_exchange_weak(seen, seen + 1, std::memory_order_relaxed)) {
      return seen % kEndUnit;
    }
  }
  return -1;
}

// Moves the second half of another thread's share to an empty one, and returns whether there was
// any. Stealing one chunk at a time would walk through memory backwards, and defeat prefetching.
bool steal_half(std::atomic<uint64_t>& victim, std::atomic<uint64_t>& own) {
  uint64_t seen = victim.load(std::memory_order_relaxed);
  while (true) {
    const uint64_t first = seen % kEndUnit, end = seen / kEndUnit, middle = (first + end) / 2;
    if (first == end) return false;
    if (victim.compare_exchange_weak(seen, middle * kEndUnit + first, std::memory_order_relaxed)) {
      own = end * kEndUnit + middle;
      return true;
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int size, const Affinity& affinity)
    : size_(std::clamp<int>(size, 1, kField)),
      affinity_(affinity),
      slots_(std::make_unique<Slot[]>(size_)) {}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  for (int slot = 1; slot < started_; ++slot) {
    wake(slots_[slot]);
    slots_[slot].thread.join();
  }
}

void ThreadPool::run(int threads, int64_t count, int64_t grain, LoopBody body) {
  grain = std::max<int64_t>(grain, 1);
  const int64_t grains = divide_up(count, grain);
  threads = static_cast<int>(std::min<int64_t>({threads, size_, grains}));
  if (threads == 1 || busy_.exchange(true, std::memory_order_acquire)) {
    return PacedLoop(body, grain, 0).run(0, count);
  }

  threads = start_workers(threads);
  const int64_t chunk_size = grain * divide_up(grains, threads * kChunksPerThread);
  const int64_t chunks = divide_up(count, chunk_size);
  for (int slot = 0; slot < threads; ++slot) {
    const uint64_t first = chunks * slot / threads, end = chunks * (slot + 1) / threads;
    slots_[slot].share.store(end * kEndUnit + first, std::memory_order_relaxed);
  }
  loop_ = {&body, count, grain, chunk_size, threads, float_mode()};
  state_ = uint64_t{++loop_number_} << kNumberShift | static_cast<uint64_t>(threads) << kSlotsShift;
  for (int slot = 1; slot < threads; ++slot) wake(slots_[slot]);

  work(0);
  wait_for_workers();

  std::exception_ptr failure;
  if (failed_.load(std::memory_order_relaxed)) {
    failure = std::exchange(failure_, nullptr);
    failed_ = false;
  }
  busy_.store(false, std::memory_order_release);
  if (failure) std::rethrow_exception(failure);
}

// Returns how many threads there are to use: fewer than asked if the system refuses more.
int ThreadPool::start_workers(int threads) {
  if (started_ >= threads) return threads;
  // Workers inherit this mask, so that signals go to the application's own threads.
  sigset_t blocked, previous;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  try {
    for (; started_ < threads; ++started_) {
      slots_[started_].thread = std::thread(&ThreadPool::serve, this, started_);
      affinity_.apply_to(slots_[started_].thread);
#ifdef __linux__
      pthread_setname_np(slots_[started_].thread.native_handle(), "ortcore-cpu");
#endif
    }
  } catch (const std::exception&) {
    threads = started_;
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return threads;
}

// The sleeper sets `asleep` and then looks for work, and the waker does the reverse, all in one
// total order; so at least one of them sees the other.
void ThreadPool::wake(Slot& slot) {
  if (!slot.asleep || !slot.asleep.exchange(false)) return;
  const std::lock_guard lock(slot.mutex);
  slot.wakeup.notify_one();
}

void ThreadPool::serve(int slot) {
  const StopScope scope(this);
  Slot& own = slots_[slot];
  uint32_t last_loop = 0;
  while (true) {
    bool joined = false;
    const auto called = [&] { return (joined = join_loop(slot, last_loop)) || stopping_; };
    if (!spin_until(called)) {
      std::unique_lock lock(own.mutex);
      own.asleep = true;
      if (!called()) own.wakeup.wait(lock, [&] { return !own.asleep; });
      own.asleep = false;
    }
    if (joined) {
      if (float_mode() != loop_.mode) set_float_mode(loop_.mode);
      work(slot);
      state_.fetch_sub(1, std::memory_order_release);
    } else if (stopping_) {
      return;
    }
  }
}

bool ThreadPool::join_loop(int slot, uint32_t& last_loop) {
  uint64_t state = state_;
  while (state >> kNumberShift != last_loop &&
         slot < static_cast<int>(state >> kSlotsShift & kField)) {
    if (state_.compare_exchange_weak(state, state + 1)) {
      last_loop = static_cast<uint32_t>(state >> kNumberShift);
      return true;
    }
  }
  return false;
}

void ThreadPool::work(int slot) noexcept {
  const Loop loop = loop_;
  PacedLoop paced(*loop.body, loop.grain, slot);
  try {
    auto& own = slots_[slot].share;
    const auto steal = [&] {
      for (int offset = 1; offset < loop.threads; ++offset) {
        if (steal_half(slots_[(slot + offset) % loop.threads].share, own)) {
          if (failed_) own = 0;  // `fail` may have missed these chunks as they moved.
          return true;
        }
      }
      return false;
    };
    do {
      for (int64_t chunk; (chunk = take_chunk(own)) >= 0;) {
        const int64_t begin = chunk * loop.chunk_size;
        paced.run(begin, begin + std::min(loop.chunk_size, loop.count - begin));
      }
    } while (steal());
  } catch (...) {
    fail();
  }
}

// Keeps the current exception if it is the loop's first, and drops the chunks that are left.
void ThreadPool::fail() noexcept {
  if (!failed_.exchange(true)) failure_ = std::current_exception();
  for (int slot = 0; slot < loop_.threads; ++slot) slots_[slot].share = 0;
}

// The workers' stop check. Only the caller polls the run's own, since it may run signal handlers.
void ThreadPool::poll() {
  if (failed_.load(std::memory_order_relaxed)) throw Abandoned{};
}

void ThreadPool::wait_for_workers() {
  state_.fetch_and(~(kField << kSlotsShift));
  const auto all_left = [&] { return (state_.load(std::memory_order_acquire) & kField) == 0; };
  if (spin_until(all_left)) return;
  while (!all_left()) {
    try {
      if (!failed_.load(std::memory_order_relaxed)) check_stop();
    } catch (...) {
      fail();
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

}  // namespace ortcore::cpu

// A lock for Python's `with` statement that survives Ctrl-C and fork.
//
// Entering and leaving are native, so Python cannot run a signal handler between them and the
// block.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <atomic>
#include <optional>
#include <string>

#include "ortcore/python.h"

namespace ortcore::python {

// The GIL guards every member but the semaphore.
class Lock {
 public:
  // With a `refusal`, entering a held lock raises that message instead of waiting or nesting.
  explicit Lock(std::optional<std::string> refusal) : refusal_(std::move(refusal)) {
    sem_init(&open_, 0, 1);
  }
  Lock(const Lock&) = delete;
  ~Lock() { sem_destroy(&open_); }

  static void watch_forks() {
    pthread_atfork(nullptr, nullptr, [] {
      ++forks_;
      forking_thread_ = this_thread();
    });
  }

  void acquire() {
    if (forks_seen_ != forks_) recover_from_fork();
    if (refusal_ && depth_) throw Error(ErrorKind::Fail, *refusal_);
    if (owner_ != this_thread()) {
      if (sem_trywait(&open_) != 0) wait();
      owner_ = this_thread();
    }
    ++depth_;
  }

  void release() {
    if (owner_ != this_thread())
      throw Error(ErrorKind::Fail, "This thread does not hold the lock.");
    if (--depth_) return;
    owner_ = kNobody;
    sem_post(&open_);
  }

  // What `with` holds as `__exit__` on Python 3.14. There a signal handler can raise between
  // `__enter__` and the block, and Python then drops this object without calling it.
  class Exit {
   public:
    explicit Exit(pybind11::object lock)
        : keep_alive_(std::move(lock)), lock_(keep_alive_.cast<Lock&>()) {}
    Exit(const Exit&) = delete;
    ~Exit() {
      if (!called_ && thread_ == this_thread() && own_depth() > depth_before_) lock_.release();
    }

    void call() {
      called_ = true;
      lock_.release();
    }

   private:
    size_t own_depth() const { return lock_.owner_ == thread_ ? lock_.depth_ : 0; }

    const pybind11::object keep_alive_;
    Lock& lock_;
    const uint64_t thread_ = this_thread();
    const size_t depth_before_ = own_depth();
    bool called_ = false;
  };

 private:
  static constexpr uint64_t kNobody = 0;

  // Unlike a pthread_t, this number is never given to another thread, even in a forked child.
  static uint64_t this_thread() {
    static std::atomic<uint64_t> last{kNobody};
    thread_local const uint64_t number = ++last;
    return number;
  }

  void wait() {
    const auto until_open_or_signalled = [this] {
      const WithoutGil released;
      return sem_wait(&open_) == 0;
    };
    while (!until_open_or_signalled()) {
      if (PyErr_CheckSignals()) throw pybind11::error_already_set();
    }
  }

  // Only the thread that forked exists in the child, so any other holder is gone.
  void recover_from_fork() {
    forks_seen_ = forks_;
    if (owner_ != forking_thread_) owner_ = kNobody, depth_ = 0;
    sem_init(&open_, 0, depth_ ? 0 : 1);
  }

  inline static uint64_t forks_ = 0;
  inline static uint64_t forking_thread_ = kNobody;

  const std::optional<std::string> refusal_;
  sem_t open_;
  uint64_t owner_ = kNobody;
  size_t depth_ = 0;
  uint64_t forks_seen_ = forks_;
};

}  // namespace ortcore::python

// Taking and releasing the GIL, safely also on a daemon thread while the interpreter exits.
//
// Python ends such a thread by unwinding its stack as soon as it wants the GIL. That aborts the
// process at the first destructor, and drops objects without the GIL on the way there.
#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace ortcore {

// Returns `work()`, which may want the GIL and should own nothing. If Python ends the thread
// meanwhile, it sleeps until the process is gone.
template <typename Work>
auto unless_exiting(const Work& work) {
  try {
    return work();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

class WithGil {
 public:
  WithGil() : state_(unless_exiting([] { return PyGILState_Ensure(); })) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    unless_exiting([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_;
};

}  // namespace ortcore

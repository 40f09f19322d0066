// Calling Python code that must finish although Ctrl-C arrives.
//
// Python runs signal handlers on the main thread, as any Python function starts and as any native
// one returns. A handler's exception can therefore skip any cleanup that is written in Python, even
// in `finally` or `__exit__`. It cannot skip native code, and it never reaches another thread.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>
#include <thread>

#include "ortcore/python.h"

namespace ortcore::python {

namespace py = pybind11;

inline bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

// Whether the Python code that is running belongs to one of ortcore's packages.
inline bool is_inside_ortcore() {
  PyObject* globals = PyEval_GetGlobals();
  PyObject* name = globals ? PyDict_GetItemString(globals, "__name__") : nullptr;
  return name && PyUnicode_Check(name) && std::string(py::str(name)).starts_with("ortcore");
}

// Clears the current exception and returns it.
inline PyObject* take_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback) PyException_SetTraceback(value, traceback);
  Py_XDECREF(traceback);
  Py_DECREF(type);
  return value;
}

// Makes `exception` the current one, and takes over its reference.
inline void set_exception(PyObject* exception) {
  PyErr_Restore(Py_NewRef(Py_TYPE(exception)), exception, PyException_GetTraceback(exception));
}

// Holds back the first interrupt, which is what a signal handler raised, until some work is done.
class HeldInterrupt {
 public:
  // Handles the signals that have already arrived, so that they do not strike the work as it
  // starts.
  HeldInterrupt() {
    handle_signals();
    came_before_ = interrupt_ != nullptr;
  }
  HeldInterrupt(const HeldInterrupt&) = delete;

  // Takes the current exception if it is an interrupt, such as KeyboardInterrupt or SystemExit.
  bool take() {
    if (PyErr_ExceptionMatches(PyExc_Exception)) return false;
    keep();
    return true;
  }

  // Returns the work's `result`, or raises the interrupt in place of its result or its error.
  PyObject* raise_or_return(PyObject* result) {
    if (!interrupt_) return result;
    Py_XDECREF(result);
    set_exception(std::exchange(interrupt_, nullptr));
    return nullptr;
  }

  // Has Python raise the interrupt at its next chance. A destructor cannot raise it itself.
  // If it struck while the program's own code dropped an object, there is no call of ours to fail,
  // and it is reported as Python reports one in any finalizer.
  void raise_later() {
    {
      const py::error_scope current;
      handle_signals();
    }
    if (!interrupt_) return;
    const auto raise = [](void* exception) {
      set_exception(static_cast<PyObject*>(exception));
      return -1;
    };
    PyObject* interrupt = std::exchange(interrupt_, nullptr);
    const bool has_caller = came_before_ || is_inside_ortcore();
    if (has_caller && is_main_thread() && Py_AddPendingCall(raise, interrupt) == 0) return;
    const py::error_scope current;
    set_exception(interrupt);
    PyErr_WriteUnraisable(nullptr);
  }

 private:
  void handle_signals() {
    while (Py_MakePendingCalls() != 0) keep();
  }

  void keep() {
    PyObject* exception = take_exception();
    if (interrupt_) {
      Py_DECREF(exception);
    } else {
      interrupt_ = exception;
    }
  }

  PyObject* interrupt_ = nullptr;
  bool came_before_ = false;
};

// Calls `function` again each time that an interrupt stops it.
inline PyObject* call_to_completion(PyObject* function, PyObject* const* arguments,
                                    Py_ssize_t count, HeldInterrupt& interrupt) {
  // Holding the key down for a few seconds still escapes from a driver that hangs.
  constexpr int kMaxAttempts = 100;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    PyObject* result =
        unless_exiting([&] { return PyObject_Vectorcall(function, arguments, count, nullptr); });
    if (result || !interrupt.take()) return result;
  }
  // A device may still be using what the arguments hold, so they must never be freed.
  for (Py_ssize_t index = 0; index < count; ++index) Py_INCREF(arguments[index]);
  Py_RETURN_NONE;
}

inline PyObject* call_uninterruptible(PyObject* function, PyObject* const* arguments,
                                      Py_ssize_t count) {
  HeldInterrupt interrupt;
  return interrupt.raise_or_return(call_to_completion(function, arguments, count, interrupt));
}

inline PyObject* call_finalizer(PyObject* function, PyObject* const* arguments, Py_ssize_t count) {
  if (!interpreter_is_running()) Py_RETURN_NONE;
  HeldInterrupt interrupt;
  PyObject* result = call_to_completion(function, arguments, count, interrupt);
  if (!result) PyErr_WriteUnraisable(function);
  Py_XDECREF(result);
  interrupt.raise_later();
  Py_RETURN_NONE;
}

// Returns a native callable that passes `function` to `call`, and binds as a method does.
template <auto call>
py::object decorate(const py::function& function) {
  static PyMethodDef definition{"uninterruptible",
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                                METH_FASTCALL, nullptr};
  const auto native =
      py::reinterpret_steal<py::object>(PyCFunction_New(&definition, function.ptr()));
  PyObject* method = native ? PyInstanceMethod_New(native.ptr()) : nullptr;
  if (!method) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(method);
}

// On the main thread, has a new thread call `function`, and waits without handling signals.
inline py::object call_off_main_thread(const py::function& function) {
  PyObject *result = nullptr, *exception = nullptr;
  const auto call = [&] {
    result = unless_exiting([&] { return PyObject_CallNoArgs(function.ptr()); });
    if (!result) exception = take_exception();
  };
  if (is_main_thread() && interpreter_is_running()) {
    const WithoutGil released;
    try {
      std::thread([&] {
        const WithGil gil;
        call();
      }).join();
    } catch (const std::system_error&) {
      // The process is out of threads, so the call is made below.
    }
  }
  if (!result && !exception) call();
  if (result) return py::reinterpret_steal<py::object>(result);
  set_exception(exception);
  throw py::error_already_set();
}

}  // namespace ortcore::python

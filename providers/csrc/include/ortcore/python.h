// What a pybind11 module needs in order to take and return ortcore's types.
#pragma once

#include <pybind11/pybind11.h>

#include "ortcore/buffer.h"
#include "ortcore/cancellation.h"
#include "ortcore/error.h"
#include "ortcore/gil.h"
#include "ortcore/tensor.h"

namespace ortcore {

// False once the interpreter is shutting down, when taking the GIL could hang the thread.
inline bool interpreter_is_running() { return Py_IsInitialized() != 0; }

// Needs the GIL. None becomes null.
inline Opaque hold(pybind11::object object) {
  if (object.is_none()) return nullptr;
  return Opaque(object.release().ptr(), [](void* pointer) {
    if (!interpreter_is_running()) return;
    const WithGil gil;
    unless_exiting([pointer] { Py_DECREF(static_cast<PyObject*>(pointer)); });
  });
}

// Needs the GIL. Null becomes None.
inline pybind11::object held(const Opaque& opaque) {
  if (!opaque) return pybind11::none();
  return pybind11::reinterpret_borrow<pybind11::object>(static_cast<PyObject*>(opaque.get()));
}

// Makes this module raise `Error` and std::bad_alloc as the classes of `ortcore_providers`.
inline void translate_errors() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    const auto raise = [](const char* name, std::string_view message) {
      const auto type = pybind11::module_::import("ortcore_providers._errors").attr(name);
      const auto text = pybind11::bytes(message).attr("decode")("utf-8", "replace");
      PyErr_SetObject(type.ptr(), text.ptr());
    };
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      constexpr const char* kNames[] = {"Fail", "InvalidArgument", "OutOfMemory", "Cancelled"};
      raise(kNames[static_cast<int>(error.kind())], error.what());
    } catch (const std::bad_alloc&) {
      raise("OutOfMemory", "The process is out of host memory.");
    }
  });
}

// Call first in PYBIND11_MODULE. After it, functions can take and return `Tensor`, and take
// `std::shared_ptr<Buffer>`, `std::shared_ptr<BufferSource>` (an Arena) and `Cancellation`.
inline void import_ortcore() {
  pybind11::module_::import("ortcore_providers._native");
  translate_errors();
}

}  // namespace ortcore

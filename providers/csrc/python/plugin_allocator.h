// Lets the arena call an `Allocator` that is written in Python, from any thread.
#pragma once

#include "arena.h"
#include "ortcore/error.h"
#include "ortcore/python.h"
#include "python/interrupts.h"

namespace ortcore::python {

namespace py = pybind11;

inline size_t size_or_unlimited(const py::object& size) {
  return size.is_none() ? kUnlimited : size.cast<size_t>();
}

inline ArenaConfig read_arena_config(const py::object& config) {
  return {.limit = size_or_unlimited(config.attr("limit")),
          .exact = config.attr("exact").cast<bool>(),
          .first_block_nbytes = config.attr("first_block_nbytes").cast<size_t>(),
          .max_growth_nbytes = config.attr("max_growth_nbytes").cast<size_t>(),
          .max_dead_nbytes = config.attr("max_dead_nbytes").cast<size_t>(),
          .pooled = config.attr("pooled").cast<bool>()};
}

class PluginAllocator final : public RawAllocator {
 public:
  PluginAllocator(const py::object& allocator, std::string name)
      : allocator_(hold(allocator)), name_(std::move(name)) {
    alignment = allocator.attr("alignment").cast<size_t>();
    max_nbytes = size_or_unlimited(allocator.attr("max_nbytes"));
    splittable = allocator.attr("splittable").cast<bool>();
    // Not in the contract: the conformance suite keeps guard bytes in front of each block.
    front_nbytes_ = py::getattr(allocator, "_front_nbytes", py::int_(0)).cast<size_t>();
    if (alignment == 0) throw broken("has an alignment of 0, where a power of two is expected");
  }

  RawBlock allocate(size_t nbytes) override {
    const WithGil gil;
    const py::object handle = call("allocate", nbytes);
    if (handle.is_none()) throw broken("returned None from allocate(), not a handle");
    RawBlock block{hold(handle)};
    block.offset = front_nbytes_;
    try {
      block.address = address_of(handle, "address");
      block.host = reinterpret_cast<std::byte*>(address_of(handle, "host_address"));
    } catch (...) {
      free(block);
      throw;
    }
    return block;
  }

  void free(const RawBlock& block) noexcept override {
    if (!interpreter_is_running()) return;
    const WithGil gil;
    py::error_scope pending;  // A buffer may be dropped while an exception is on its way up.
    HeldInterrupt interrupt;
    try {
      invoke("free", held(block.handle));
    } catch (py::error_already_set& error) {
      // An interrupted call is not repeated, since that might free the block twice.
      error.restore();
      if (!interrupt.take()) PyErr_WriteUnraisable(held(allocator_).ptr());
    }
    interrupt.raise_later();
  }

  bool seal(const RawBlock& block) override {
    const WithGil gil;
    return py::bool_(call("seal", held(block.handle)));
  }

  void empty_cache() override {
    const WithGil gil;
    call("empty_cache");
  }

 private:
  Error broken(const std::string& how) const {
    return Error(ErrorKind::Fail, "The allocator of " + name_ + " " + how + ".");
  }

  template <typename... Arguments>
  py::object invoke(const char* method, const Arguments&... arguments) const {
    const py::object function = held(allocator_).attr(method);
    const py::tuple given = py::make_tuple(arguments...);
    PyObject* result =
        unless_exiting([&] { return PyObject_CallObject(function.ptr(), given.ptr()); });
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  template <typename... Arguments>
  py::object call(const char* method, const Arguments&... arguments) const {
    try {
      return invoke(method, arguments...);
    } catch (py::error_already_set& error) {
      const std::string message = py::str(error.value());
      if (error.matches(PyExc_MemoryError)) {
        throw Error(ErrorKind::OutOfMemory,
                    message.empty() ? "the allocator has no more" : message);
      }
      const auto ours = py::module_::import("ortcore_providers._errors").attr("OrtError");
      if (error.matches(ours) || !error.matches(PyExc_Exception)) throw;
      const std::string type = py::str(error.type().attr("__name__"));
      throw broken("raised " + type + " in " + method + "(): " + message);
    }
  }

  uintptr_t address_of(const py::object& handle, const char* method) const {
    const py::object given = call(method, handle);
    if (given.is_none()) return 0;
    const auto integer = py::reinterpret_steal<py::object>(PyNumber_Index(given.ptr()));
    const uintptr_t address = integer ? PyLong_AsSize_t(integer.ptr()) : 0;
    if (PyErr_Occurred() || address % alignment != 0) {
      PyErr_Clear();
      throw broken("gave a misaligned or invalid address: " + std::string(method) + "() returned " +
                   std::string(py::repr(given)) + ", not None or a multiple of its alignment, " +
                   std::to_string(alignment));
    }
    return address;
  }

  Opaque allocator_;
  std::string name_;
  size_t front_nbytes_;
};

}  // namespace ortcore::python

// The module ortcore_providers._native. The build copies its docstrings from _native.pyi.
#include <pybind11/stl.h>

#include <cstring>

#include "docstrings.h"
#include "pages.h"
#include "python/dlpack.h"
#include "python/fast_io_check.h"
#include "python/interrupts.h"
#include "python/lock.h"
#include "python/plugin_allocator.h"
#include "python/protobuf.h"

namespace ortcore::python {
namespace {

using namespace py::literals;
using Shape = std::vector<int64_t>;
using BufferRef = std::shared_ptr<Buffer>;

// Below this, a copy takes less time than handing the GIL over and getting it back.
constexpr size_t kLongCopyNbytes = 64 << 10;

// Any sequence of integers. One past int64 is a shape that overflows, not a failed conversion.
Shape read_shape(const py::sequence& sizes) {
  Shape shape(sizes.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const py::object size = sizes[axis];
    shape[axis] = PyLong_AsLongLong(size.ptr());
    if (shape[axis] == -1 && PyErr_Occurred()) {
      const bool overflows = PyErr_ExceptionMatches(PyExc_OverflowError);
      PyErr_Clear();
      throw Error(ErrorKind::InvalidArgument,
                  "The shape " + std::string(py::repr(sizes)) +
                      (overflows ? " overflows 64 bits." : " must hold integers only."));
    }
  }
  return shape;
}

Lifetime lifetime_of(bool lasting) { return lasting ? Lifetime::Lasting : Lifetime::Workspace; }

BufferRef borrow(size_t nbytes, uintptr_t address, uintptr_t host_address, py::object handle,
                 py::object memory, py::object owner, bool read_only) {
  auto buffer = std::make_shared<Buffer>();
  buffer->nbytes = nbytes;
  buffer->address = address;
  buffer->host = reinterpret_cast<std::byte*>(host_address);
  buffer->handle = hold(std::move(handle));
  buffer->memory = hold(std::move(memory));
  buffer->owner = hold(std::move(owner));
  buffer->read_only = read_only;
  buffer->borrowed = true;
  return buffer;
}

void copy_from(Buffer& target, const Buffer& source) {
  if (source.nbytes != target.nbytes) {
    throw Error(ErrorKind::InvalidArgument, "Cannot copy " + std::to_string(source.nbytes) +
                                                " bytes into a buffer of " +
                                                std::to_string(target.nbytes) + ".");
  }
  if (target.read_only) throw Error(ErrorKind::InvalidArgument, "The target buffer is read-only.");
  require_host(source);
  require_host(target);
  std::optional<WithoutGil> release;
  if (target.nbytes >= kLongCopyNbytes) release.emplace();
  if (target.nbytes) std::memmove(target.host, source.host, target.nbytes);
}

void bind_buffer(py::module_& module) {
  py::class_<Buffer, BufferRef>(module, "Buffer", py::is_final(), doc::Buffer)
      .def_static("borrow", &borrow, "nbytes"_a, py::kw_only(), "address"_a = 0,
                  "host_address"_a = 0, "handle"_a = py::none(), "memory"_a = py::none(),
                  "owner"_a = py::none(), "read_only"_a = false, doc::Buffer_borrow)
      .def_property_readonly(
          "handle", [](const Buffer& self) { return held(self.handle); }, doc::Buffer_handle)
      .def_property_readonly(
          "memory", [](const Buffer& self) { return held(self.memory); }, doc::Buffer_memory)
      .def_property_readonly(
          "host_address", [](const Buffer& self) { return reinterpret_cast<uintptr_t>(self.host); },
          doc::Buffer_host_address)
      .def_readonly("offset", &Buffer::offset, doc::Buffer_offset)
      .def_readonly("nbytes", &Buffer::nbytes, doc::Buffer_nbytes)
      .def_readonly("address", &Buffer::address, doc::Buffer_address)
      .def_readonly("read_only", &Buffer::read_only, doc::Buffer_read_only)
      .def_readonly("borrowed", &Buffer::borrowed, doc::Buffer_borrowed)
      .def("slice", &slice, "offset"_a, "nbytes"_a, py::kw_only(), "read_only"_a = false,
           doc::Buffer_slice)
      .def("copy_from", &copy_from, "source"_a, doc::Buffer_copy_from)
      .def(
          "numpy",
          [](py::handle self) {
            const auto& buffer = self.cast<const Buffer&>();
            const int64_t shape[] = {static_cast<int64_t>(buffer.nbytes)};
            return view_array(buffer, ElementType::UInt8, shape, self);
          },
          doc::Buffer_numpy);
  module.def("overlap", &overlaps, "first"_a, "second"_a);
}

Tensor make_tensor(BufferRef buffer, int type_number, const py::sequence& sizes) {
  const ElementType type = element_type(type_number);
  Shape shape = read_shape(sizes);
  if (type == ElementType::String) {
    const py::object owner = held(buffer->owner);
    if (!py::isinstance<py::array>(owner) || py::array(owner).dtype().kind() != 'O' ||
        py::array(owner).size() != element_count(shape)) {
      throw Error(ErrorKind::InvalidArgument,
                  "A string tensor cannot be laid over raw bytes. Use Tensor.from_numpy.");
    }
  }
  return view_as(std::move(buffer), type, std::move(shape));
}

void bind_tensor(py::module_& module) {
  py::class_<Tensor>(module, "Tensor", py::is_final(), doc::Tensor)
      .def(py::init(&make_tensor), "buffer"_a.none(false), "element_type"_a, "shape"_a,
           doc::Tensor_init)
      .def_static(
          "from_numpy", [](const py::object& array) { return from_numpy(py::array(array)); },
          "array"_a, doc::Tensor_from_numpy)
      .def_property_readonly(
          "buffer", [](const Tensor& self) { return self.buffer; }, doc::Tensor_buffer)
      .def_property_readonly(
          "element_type",
          [](const Tensor& self) { return types().members[static_cast<int>(self.element_type)]; },
          doc::Tensor_element_type)
      .def_property_readonly(
          "dtype", [](const Tensor& self) { return dtype_of(self.element_type); },
          doc::Tensor_dtype)
      .def_property_readonly(
          "shape",
          [](const Tensor& self) {
            py::tuple shape(self.shape.size());
            for (size_t axis = 0; axis < shape.size(); ++axis) {
              shape[axis] = self.shape[axis];
            }
            return shape;
          },
          doc::Tensor_shape)
      .def_property_readonly("size", &Tensor::size, doc::Tensor_size)
      .def_property_readonly("nbytes", &Tensor::nbytes, doc::Tensor_nbytes)
      .def_property_readonly(
          "address", [](const Tensor& self) { return self.buffer->address; }, doc::Tensor_address)
      .def(
          "reshape",
          [](const Tensor& self, const py::sequence& shape) {
            return reshape(self, read_shape(shape));
          },
          "shape"_a, doc::Tensor_reshape)
      .def(
          "numpy", [](py::handle self) { return to_numpy(self.cast<const Tensor&>(), self); },
          doc::Tensor_numpy)
      .def("__repr__", [](const Tensor& self) {
        return "Tensor(" + std::string(name_of(self.element_type)) + to_string(self.shape) + ")";
      });
  module.def(
      "byte_count",
      [](int type, const py::sequence& shape) {
        return byte_count(element_type(type), read_shape(shape));
      },
      "element_type"_a, "shape"_a);
}

Tensor empty(Arena& arena, int type_number, const py::sequence& sizes, bool lasting,
             StreamTag stream) {
  const ElementType type = element_type(type_number);
  Shape shape = read_shape(sizes);
  if (type == ElementType::String) {
    const auto full = py::module_::import("numpy").attr("full");
    return string_tensor(full(element_count(shape), "", dtype_of(type)), shape);
  }
  BufferRef buffer = arena.allocate(byte_count(type, shape), lifetime_of(lasting), stream);
  return {std::move(buffer), type, std::move(shape)};
}

void bind_arena(py::module_& module) {
  py::class_<Statistics, std::shared_ptr<Statistics>>(module, "Statistics", py::is_final())
      .def(py::init())
      .def("snapshot", [](const Statistics& self) {
        const Statistics now = self.snapshot();
        return py::make_tuple(now.bytes_in_use, now.bytes_reserved, now.peak_bytes, now.allocations,
                              now.raw_allocations);
      });

  py::class_<BufferSource, std::shared_ptr<BufferSource>>(module, "_BufferSource");
  py::class_<Arena, BufferSource, std::shared_ptr<Arena>>(module, "Arena", py::is_final(),
                                                          doc::Arena)
      .def(py::init([](const py::object& allocator, const py::object& config,
                       std::shared_ptr<Statistics> statistics, py::object memory,
                       const std::string& name) {
             return std::make_shared<Arena>(std::make_unique<PluginAllocator>(allocator, name),
                                            read_arena_config(config), std::move(statistics),
                                            hold(std::move(memory)), name);
           }),
           "allocator"_a, "config"_a, "statistics"_a.none(false), "memory"_a = py::none(),
           "name"_a = "memory", doc::Arena_init)
      .def(
          "allocate",
          [](Arena& self, size_t nbytes, bool lasting, StreamTag stream) {
            return self.allocate(nbytes, lifetime_of(lasting), stream);
          },
          "nbytes"_a, "lasting"_a = false, "stream"_a = kNoStream, doc::Arena_allocate)
      .def("empty", &empty, "element_type"_a, "shape"_a, "lasting"_a = false,
           "stream"_a = kNoStream, doc::Arena_empty)
      .def("open_stream", &Arena::open_stream, doc::Arena_open_stream)
      .def("close_stream", &Arena::close_stream, "stream"_a, doc::Arena_close_stream)
      .def("keep_idle_blocks", &Arena::keep_idle_blocks, "keep"_a, doc::Arena_keep_idle_blocks)
      .def("shrink", &Arena::shrink, doc::Arena_shrink)
      .def("seal", &Arena::seal, doc::Arena_seal);

  py::class_<Pages>(module, "Pages", py::is_final())
      .def(py::init([](size_t nbytes, bool whole) {
             return std::make_unique<Pages>(nbytes,
                                            whole ? Pages::Use::Whole : Pages::Use::Partial);
           }),
           "nbytes"_a, py::kw_only(), "whole"_a = false)
      .def(py::init<size_t, int>(), "nbytes"_a, "descriptor"_a)
      .def_property_readonly(
          "address", [](const Pages& self) { return reinterpret_cast<uintptr_t>(self.data()); })
      .def_property_readonly("nbytes", &Pages::nbytes)
      .def("protect", &Pages::protect, py::kw_only(), "read"_a, "write"_a)
      .def("release", &Pages::release);
}

void bind_runs(py::module_& module) {
  py::class_<Cancellation>(module, "Cancellation", py::is_final(), doc::Cancellation)
      .def(py::init(), doc::Cancellation_init)
      .def_property(
          "requested", [](const Cancellation& self) { return self.requested.load(); },
          [](Cancellation& self, bool requested) { self.requested = requested; },
          doc::Cancellation_requested);

  using Declared = std::tuple<py::object, int, std::optional<Shape>>;
  py::class_<FastIoCheck>(module, "FastIoCheck", py::is_final())
      .def(py::init([](const std::vector<Declared>& declared) {
             std::vector<Declaration> inputs;
             for (const auto& [name, type, shape] : declared) {
               inputs.push_back({name, type ? element_type(type) : ElementType{}, shape});
             }
             return FastIoCheck(std::move(inputs));
           }),
           "declarations"_a)
      .def("to_tensors", &FastIoCheck::to_tensors, "feed"_a)
      .def("to_arrays", &FastIoCheck::to_arrays, "results"_a);
}

void bind_interrupts(py::module_& module) {
  Lock::watch_forks();
  py::class_<Lock> lock(module, "Lock", py::is_final());
  lock.def(py::init<std::optional<std::string>>(), "refusal"_a = py::none())
      .def("acquire", &Lock::acquire)
      .def("release", &Lock::release)
      .def("__enter__", &Lock::acquire);
  if constexpr (PY_MINOR_VERSION == 14) {  // https://github.com/python/cpython/issues/148874
    py::class_<Lock::Exit>(lock, "_Exit", py::is_final())
        .def("__call__", [](Lock::Exit& self, py::handle, py::handle, py::handle) { self.call(); });
    lock.def_property_readonly(
        "__exit__", [](py::object self) { return std::make_unique<Lock::Exit>(std::move(self)); });
  } else {
    lock.def("__exit__", [](Lock& self, py::handle, py::handle, py::handle) { self.release(); });
  }
  module.def("uninterruptible", &decorate<call_uninterruptible>, "function"_a,
             doc::uninterruptible);
  module.def("finalizer", &decorate<call_finalizer>, "function"_a, doc::finalizer);
  module.def("call_off_main_thread", &call_off_main_thread, "function"_a);
}

void bind_dlpack(py::module_& module) {
  module.def("export_dlpack", &dlpack::export_tensor, "tensor"_a, "address"_a, "device"_a,
             py::kw_only(), "versioned"_a, "copied"_a);
  module.def("describe_dlpack", &dlpack::describe, "capsule"_a);
  module.def("consume_dlpack", &dlpack::consume, "capsule"_a);
}

void bind_protobuf(py::module_& module) {
  py::class_<protobuf::Decoder>(module, "ProtobufDecoder", py::is_final())
      .def(py::init<const protobuf::Decoder::Messages&>(), "messages"_a)
      .def("decode", &protobuf::Decoder::decode, "message"_a, "data"_a, "max_messages"_a);
}

}  // namespace
}  // namespace ortcore::python

PYBIND11_MODULE(_native, module) {
  ortcore::translate_errors();
  ortcore::python::bind_buffer(module);
  ortcore::python::bind_tensor(module);
  ortcore::python::bind_arena(module);
  ortcore::python::bind_runs(module);
  ortcore::python::bind_interrupts(module);
  ortcore::python::bind_dlpack(module);
  ortcore::python::bind_protobuf(module);
}

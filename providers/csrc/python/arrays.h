// Between NumPy arrays and tensors. Every array enters ortcore through `from_numpy`.
#pragma once

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/numpy.h>

#include <array>

#include "ortcore/python.h"
#include "views.h"

namespace ortcore::python {

namespace py = pybind11;

// The later types are those of ml_dtypes, which is imported only when one of them is used.
constexpr int kNumpyTypeCount = static_cast<int>(ElementType::BFloat16);

// Python's `ElementType` members and their dtypes, by number.
struct TypeTable {
  py::object lookup;
  py::object as_strings;
  std::array<py::object, kElementTypeCount> members;
  std::array<py::dtype, kNumpyTypeCount> dtypes;
};

inline const TypeTable& types() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<TypeTable> table;
  const auto build = [] {
    const auto enumeration =
        py::module_::import("ortcore_providers._graph.element_types").attr("ElementType");
    TypeTable built;
    built.lookup = enumeration.attr("of");
    built.as_strings = py::module_::import("ortcore_providers._graph.strings").attr("as_strings");
    for (int number = 1; number < kElementTypeCount; ++number) {
      built.members[number] = enumeration(number);
      if (number < kNumpyTypeCount) built.dtypes[number] = built.members[number].attr("dtype");
    }
    return built;
  };
  return table.call_once_and_store_result(build).get_stored();
}

inline py::dtype dtype_of(ElementType type) {
  const int number = static_cast<int>(type);
  if (number < kNumpyTypeCount) return types().dtypes[number];
  return types().members[number].attr("dtype");
}

inline ElementType element_type(int number) {
  if (number < 1 || number >= kElementTypeCount) types().lookup(number);  // Raises, and says why.
  return static_cast<ElementType>(number);
}

inline ElementType element_type(const py::dtype& dtype) {
  const TypeTable& table = types();
  for (int number = 1; number < kNumpyTypeCount; ++number) {
    if (table.dtypes[number].is(dtype)) return static_cast<ElementType>(number);
  }
  return static_cast<ElementType>(table.lookup(dtype).cast<int>());
}

inline bool is_packed(ElementType type) { return bit_width(type) % 8 != 0; }

inline Tensor string_tensor(py::object strings, std::vector<int64_t> shape) {
  auto buffer = std::make_shared<Buffer>();
  buffer->borrowed = true;
  buffer->owner = hold(std::move(strings));
  return {std::move(buffer), ElementType::String, std::move(shape)};
}

inline bool is_dense_and_aligned(const py::array& array) {
  const auto address = reinterpret_cast<uintptr_t>(array.data());
  return (array.flags() & py::array::c_style) && address % array.dtype().alignment() == 0;
}

// Shares a dense, aligned array in the host's byte order, and copies any other.
inline Tensor from_numpy(py::array array) {
  const ElementType type = element_type(array.dtype());
  std::vector<int64_t> shape(array.shape(), array.shape() + array.ndim());
  if (type == ElementType::String) return string_tensor(types().as_strings(array), shape);

  const py::dtype given = array.dtype(), &wanted = dtype_of(type);
  if (!is_dense_and_aligned(array) || !(given.is(wanted) || given.equal(wanted))) {
    array = array.attr("astype")(wanted, "C", "unsafe", /*subok=*/false);
  }
  auto buffer = std::make_shared<Buffer>();
  buffer->nbytes = byte_count(type, shape);
  if (is_packed(type)) {
    py::array_t<uint8_t> packed(static_cast<py::ssize_t>(buffer->nbytes));
    pack_bits(static_cast<const uint8_t*>(array.data()), array.size(), bit_width(type),
              packed.mutable_data());
    array = std::move(packed);
  }
  buffer->host = static_cast<std::byte*>(const_cast<void*>(array.data()));
  buffer->address = reinterpret_cast<uintptr_t>(buffer->host);
  buffer->read_only = !array.writeable();
  buffer->borrowed = true;
  buffer->owner = hold(std::move(array));
  return {std::move(buffer), type, std::move(shape)};
}

inline py::array frozen(py::array array) {
  array.attr("setflags")(/*write=*/false);
  return array;
}

// `base` is the Python object that keeps `buffer` alive.
inline py::array view_array(const Buffer& buffer, ElementType type, Dimensions shape,
                            py::handle base) {
  constexpr size_t kNumpyMaxRank = 64;
  if (shape.size() > kNumpyMaxRank) {
    throw Error(ErrorKind::InvalidArgument, "A tensor of rank " + std::to_string(shape.size()) +
                                                " cannot be an array: NumPy allows 64 axes.");
  }
  require_host(buffer);
  py::array array(dtype_of(type), py::array::ShapeContainer(shape), buffer.host, base);
  return buffer.read_only ? frozen(std::move(array)) : array;
}

inline py::array to_numpy(const Tensor& tensor, py::handle base) {
  const Buffer& buffer = *tensor.buffer;
  if (tensor.element_type == ElementType::String) {
    py::array strings = py::array(held(buffer.owner)).reshape(tensor.shape);
    return buffer.read_only ? frozen(std::move(strings)) : strings;
  }
  if (!is_packed(tensor.element_type)) {
    return view_array(buffer, tensor.element_type, tensor.shape, base);
  }
  require_host(buffer);
  py::array unpacked(dtype_of(tensor.element_type), tensor.shape);
  unpack_bits(tensor.data<uint8_t>(), tensor.size(), bit_width(tensor.element_type),
              static_cast<uint8_t*>(unpacked.mutable_data()));
  return frozen(std::move(unpacked));
}

}  // namespace ortcore::python

// The fast path into and out of a run: plain arrays in, fresh arrays out. For anything else, valid
// or not, it returns None, and Python then converts the value or says what is wrong with it.
#pragma once

#include <optional>
#include <utility>

#include "python/arrays.h"

namespace ortcore::python {

// What the model declares for a tensor. A size below zero may be anything. With no element type,
// it is a sequence of maps, as classifiers give.
struct Declaration {
  py::object name;
  ElementType element_type;
  std::optional<std::vector<int64_t>> shape;

  template <typename Size>
  bool allows(const Size* sizes, size_t rank) const {
    const auto fits = [](int64_t declared, int64_t size) {
      return declared < 0 || declared == size;
    };
    return !shape || std::equal(shape->begin(), shape->end(), sizes, sizes + rank, fits);
  }
};

class FastIoCheck {
 public:
  explicit FastIoCheck(std::vector<Declaration> declarations)
      : declarations_(std::move(declarations)),
        ndarray_(py::module_::import("numpy").attr("ndarray")) {}

  // The feed's tensors, in the order of the declarations.
  py::object to_tensors(py::handle feed) const {
    if (!PyDict_CheckExact(feed.ptr()) || py::len(feed) != declarations_.size()) return py::none();
    py::list tensors(declarations_.size());
    for (size_t index = 0; index < declarations_.size(); ++index) {
      const Declaration& declared = declarations_[index];
      const py::handle given = PyDict_GetItem(feed.ptr(), declared.name.ptr());
      if (!given || !py::type::handle_of(given).is(ndarray_)) return py::none();
      auto array = py::reinterpret_borrow<py::array>(given);
      if (!declared.allows(array.shape(), array.ndim())) return py::none();
      if (declared.element_type == ElementType::String) {
        if (array.dtype().kind() == 'U') array = array.attr("astype")("O", "C");
        if (!holds_only_text(array)) return py::none();
        Tensor tensor = string_tensor(array, {array.shape(), array.shape() + array.ndim()});
        tensor.buffer->read_only = true;
        tensors[index] = py::cast(std::move(tensor));
        continue;
      }
      // An array that was pickled has a dtype of its own.
      const py::dtype dtype = array.dtype(), &wanted = dtype_of(declared.element_type);
      if (!(dtype.is(wanted) || dtype.equal(wanted))) return py::none();
      tensors[index] = py::cast(from_numpy(std::move(array)));
    }
    return tensors;
  }

  // Views of a program's results, if each is as declared and shares its memory with nothing.
  py::object to_arrays(py::handle results) const {
    if (!PyList_CheckExact(results.ptr()) || py::len(results) != declarations_.size()) {
      return py::none();
    }
    py::list arrays(declarations_.size());
    for (size_t index = 0; index < declarations_.size(); ++index) {
      const Declaration& declared = declarations_[index];
      const py::handle result = PyList_GET_ITEM(results.ptr(), index);
      // One reference is the list's. Another means a repeat, or a tensor that the program keeps.
      if (Py_REFCNT(result.ptr()) > 1) return py::none();
      if (declared.element_type == ElementType{}) {
        if (!is_list_of_fresh_maps(result)) return py::none();
        arrays[index] = result;
        continue;
      }
      if (!py::type::handle_of(result).is(tensor_)) return py::none();
      const auto& tensor = result.cast<const Tensor&>();
      const bool is_text = tensor.element_type == ElementType::String;
      if (tensor.element_type != declared.element_type || !(is_text || is_fresh_on_host(tensor)) ||
          !declared.allows(tensor.shape.data(), tensor.shape.size())) {
        return py::none();
      }
      if (!is_text) {
        arrays[index] = to_numpy(tensor, result);
        continue;
      }
      const auto strings = py::reinterpret_borrow<py::array>(held(tensor.buffer->owner));
      if (!holds_only_text(strings) || strings.size() != tensor.size()) return py::none();
      arrays[index] =
          is_fresh_text(tensor, strings) ? strings : copy_of_objects(strings, tensor.shape);
    }
    return arrays;
  }

 private:
  static bool holds_only_text(const py::array& array) {
    const auto* items = static_cast<PyObject* const*>(array.data());
    const auto is_text = [](PyObject* item) { return item && PyUnicode_CheckExact(item); };
    return array.dtype().kind() == 'O' && is_dense_and_aligned(array) &&
           std::all_of(items, items + array.size(), is_text);
  }

  // `array` is dense, and has as many elements as `shape`.
  static py::array copy_of_objects(const py::array& array, const std::vector<int64_t>& shape) {
    py::array copy(dtype_of(ElementType::String), shape);
    const auto* from = static_cast<PyObject* const*>(array.data());
    for (PyObject*& item : std::span(static_cast<PyObject**>(copy.mutable_data()), copy.size())) {
      Py_XDECREF(std::exchange(item, Py_NewRef(*from++)));
    }
    return copy;
  }

  // The tensor's array has two references if nothing else holds it: its buffer's, and `strings`.
  static bool is_fresh_text(const Tensor& tensor, const py::array& strings) {
    return tensor.buffer.use_count() == 1 && tensor.buffer->owner.use_count() == 1 &&
           Py_REFCNT(strings.ptr()) == 2 && strings.owndata() && strings.writeable() &&
           std::ranges::equal(tensor.shape, std::span(strings.shape(), strings.ndim()));
  }

  static bool is_list_of_fresh_maps(py::handle result) {
    if (!PyList_CheckExact(result.ptr())) return false;
    PyObject** items = PySequence_Fast_ITEMS(result.ptr());
    return std::all_of(items, items + PyList_GET_SIZE(result.ptr()), [](PyObject* item) {
      return PyDict_CheckExact(item) && Py_REFCNT(item) == 1;
    });
  }

  static bool is_fresh_on_host(const Tensor& tensor) {
    const Buffer& buffer = *tensor.buffer;
    return tensor.buffer.use_count() == 1 && !buffer.borrowed && !buffer.read_only &&
           (buffer.host || !buffer.nbytes) && !is_packed(tensor.element_type);
  }

  std::vector<Declaration> declarations_;
  py::object ndarray_;
  py::object tensor_ = py::type::of<Tensor>();
};

}  // namespace ortcore::python

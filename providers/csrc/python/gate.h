// The usual way into and out of a run: plain arrays in, fresh arrays out. Anything else, right or
// wrong, gives None, and Python then converts it or says what is wrong with it.
#pragma once

#include <optional>

#include "python/arrays.h"

namespace ortcore::python {

// What the model declares for a tensor. A size below zero may be anything.
struct Declaration {
  py::object name;
  ElementType element_type;
  std::optional<std::vector<int64_t>> shape;

  bool admits(const py::array& array) const {
    if (!array.dtype().is(dtype_of(element_type))) return false;
    if (!shape) return true;
    return std::equal(
        shape->begin(), shape->end(), array.shape(), array.shape() + array.ndim(),
        [](int64_t declared, int64_t size) { return declared < 0 || declared == size; });
  }
};

class Gate {
 public:
  explicit Gate(std::vector<Declaration> inputs)
      : inputs_(std::move(inputs)), ndarray_(py::module_::import("numpy").attr("ndarray")) {}

  // The feed's tensors, in the order of the declarations.
  py::object admit(py::handle feed) const {
    if (!PyDict_CheckExact(feed.ptr()) || py::len(feed) != inputs_.size()) return py::none();
    py::list tensors(inputs_.size());
    for (size_t index = 0; index < inputs_.size(); ++index) {
      const py::handle given = PyDict_GetItem(feed.ptr(), inputs_[index].name.ptr());
      if (!given || !py::type::handle_of(given).is(ndarray_)) return py::none();
      auto array = py::reinterpret_borrow<py::array>(given);
      if (inputs_[index].element_type == ElementType::String) return py::none();
      if (!inputs_[index].admits(array)) return py::none();
      tensors[index] = py::cast(from_numpy(std::move(array)));
    }
    return tensors;
  }

 private:
  std::vector<Declaration> inputs_;
  py::object ndarray_;
};

inline const Tensor* as_tensor(py::handle object) {
  py::detail::make_caster<Tensor> caster;
  return caster.load(object, false) ? static_cast<const Tensor*>(caster) : nullptr;
}

// Views of a program's results, if each is a host tensor of the expected element type that shares
// its memory with nothing else. The inputs must have come from `Gate::admit`.
inline py::object fresh_arrays(py::handle results, const py::tuple& element_types) {
  const size_t count = element_types.size();
  if (!PyList_CheckExact(results.ptr()) || py::len(results) != count) return py::none();
  py::list arrays(count);
  for (size_t index = 0; index < count; ++index) {
    const py::handle result = PyList_GET_ITEM(results.ptr(), index);
    const Tensor* tensor = as_tensor(result);
    if (!tensor || tensor->buffer.use_count() > 1) return py::none();
    const Buffer& buffer = *tensor->buffer;
    // One reference is the list's. Another would mean a repeat, or a tensor that the program keeps.
    if (Py_REFCNT(result.ptr()) > 1 || buffer.borrowed || buffer.read_only) return py::none();
    if (!types().members[static_cast<int>(tensor->element_type)].is(element_types[index])) {
      return py::none();
    }
    if (is_packed(tensor->element_type) || (buffer.nbytes && !buffer.host)) return py::none();
    arrays[index] = to_numpy(*tensor, result);
  }
  return arrays;
}

}  // namespace ortcore::python

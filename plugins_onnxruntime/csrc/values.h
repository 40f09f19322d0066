// Between onnxruntime's tensors and ortcore's.
#pragma once

#include "api.h"

namespace ortcore::bridge {

struct Memories;

// Returns `Undefined` for a type that the bridge does not know.
ElementType element_type_of(ort::DataType type);

// A tensor's type and shape, which stay valid as long as the tensor.
struct Description {
  ElementType element_type;
  Dimensions shape;
};

Description describe(const OrtValue* value);

// Whether two tensors start at the same address of the same device.
bool share_memory(const OrtValue* first, const OrtValue* second);

std::shared_ptr<Buffer> borrow_host(const void* data, size_t nbytes);

// The rest need the GIL.

// Returns a `Tensor` that shares the value's memory, and must not outlive it. Strings are copied.
py::object view_tensor(const OrtValue* value, const Memories& memories);

// Returns a `Tensor` with its own copy of a value in host memory.
py::object copy_tensor(const OrtValue* value);

void write_strings(OrtValue* target, const std::vector<std::string>& strings);

}  // namespace ortcore::bridge

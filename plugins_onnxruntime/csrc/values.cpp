#include "values.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstring>

#include "memory.h"

namespace ortcore::bridge {
namespace {

py::object copy_strings(const OrtValue* value, Dimensions shape) {
  py::list strings;
  for (int64_t index = 0, count = element_count(shape); index < count; ++index) {
    std::string bytes(get<size_t>(api.GetStringTensorElementLength, value, index), '\0');
    check(api.GetStringTensorElement(value, bytes.size(), index, bytes.data()));
    strings.append(decode(bytes));
  }
  py::array array = py::module_::import("numpy").attr("array")(strings, "object");
  return py::type::of<Tensor>().attr("from_numpy")(array.reshape(shape));
}

py::object make_tensor(std::shared_ptr<Buffer> buffer, const Description& described) {
  const auto& [element_type, shape] = described;
  return py::cast(Tensor{std::move(buffer), element_type, {shape.begin(), shape.end()}});
}

}  // namespace

ElementType element_type_of(ort::DataType type) {
  if (type == ort::kUInt2) return ElementType::UInt2;
  if (type == ort::kInt2) return ElementType::Int2;
  return type <= ort::kFloat4E2M1 ? static_cast<ElementType>(type) : ElementType::Undefined;
}

Description describe(const OrtValue* value) {
  ort::DataType type;
  const int64_t* sizes;
  size_t rank;
  check(api.GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  const ElementType element_type = element_type_of(type);
  if (element_type == ElementType::Undefined) {
    throw Error(ErrorKind::InvalidArgument,
                "ortcore does not know onnxruntime's element type " + std::to_string(type) + ".");
  }
  return {element_type, {sizes, rank}};
}

bool share_memory(const OrtValue* first, const OrtValue* second) {
  return get<const void*>(api.GetTensorData, first) ==
             get<const void*>(api.GetTensorData, second) &&
         api.MemoryDevice_AreEqual(api.Value_GetMemoryDevice(first),
                                   api.Value_GetMemoryDevice(second));
}

std::shared_ptr<Buffer> borrow_host(const void* data, size_t nbytes) {
  auto buffer = std::make_shared<Buffer>();
  buffer->nbytes = nbytes;
  buffer->host = static_cast<std::byte*>(const_cast<void*>(data));
  buffer->address = reinterpret_cast<uintptr_t>(data);
  buffer->borrowed = true;
  return buffer;
}

py::object view_tensor(const OrtValue* value, const Memories& memories) {
  const Description described = describe(value);
  if (described.element_type == ElementType::String) return copy_strings(value, described.shape);
  const size_t nbytes = byte_count(described.element_type, described.shape);
  return make_tensor(memories.buffer_of(value, nbytes), described);
}

py::object copy_tensor(const OrtValue* value) {
  const Description described = describe(value);
  if (described.element_type == ElementType::String) return copy_strings(value, described.shape);
  const size_t nbytes = byte_count(described.element_type, described.shape);
  if (api.MemoryDevice_GetDeviceType(api.Value_GetMemoryDevice(value)) != ort::kCpu) {
    throw Error(ErrorKind::InvalidArgument, "An initializer is not in host memory.");
  }
  py::array_t<uint8_t> bytes(static_cast<py::ssize_t>(nbytes));
  if (nbytes) std::memcpy(bytes.mutable_data(), get<const void*>(api.GetTensorData, value), nbytes);
  auto buffer = borrow_host(bytes.data(), nbytes);
  buffer->owner = hold(std::move(bytes));
  return make_tensor(std::move(buffer), described);
}

void write_strings(OrtValue* target, const std::vector<std::string>& strings) {
  for (size_t index = 0; index < strings.size(); ++index) {
    const std::string& bytes = strings[index];
    bytes.copy(get<char*>(api.GetResizedStringTensorElementBuffer, target, index, bytes.size()),
               bytes.size());
  }
}

}  // namespace ortcore::bridge

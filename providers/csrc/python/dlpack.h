// DLPack capsules, old and versioned. Python code decides which device the memory is on.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "python/arrays.h"

namespace ortcore::python::dlpack {

// The layouts, codes and capsule names are fixed by the DLPack specification, version 1.1.
struct Version {
  uint32_t major = 1;
  uint32_t minor = 1;
};

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

struct View {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  DataType type;
  int64_t* shape;
  int64_t* strides;  // In elements. Null means row-major.
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";
  View view;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";
  Version version;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  View view;
};

inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kCopied = 2;
inline constexpr uint64_t kPaddedToBytes = 4;

// DLPack names a type by a code and a width.
inline constexpr std::pair<ElementType, uint8_t> kCodes[] = {
    {ElementType::Int2, 0},
    {ElementType::Int4, 0},
    {ElementType::Int8, 0},
    {ElementType::Int16, 0},
    {ElementType::Int32, 0},
    {ElementType::Int64, 0},
    {ElementType::UInt2, 1},
    {ElementType::UInt4, 1},
    {ElementType::UInt8, 1},
    {ElementType::UInt16, 1},
    {ElementType::UInt32, 1},
    {ElementType::UInt64, 1},
    {ElementType::Float16, 2},
    {ElementType::Float32, 2},
    {ElementType::Float64, 2},
    {ElementType::BFloat16, 4},
    {ElementType::Complex64, 5},
    {ElementType::Complex128, 5},
    {ElementType::Bool, 6},
    {ElementType::Float8E4M3FN, 10},
    {ElementType::Float8E4M3FNUZ, 11},
    {ElementType::Float8E5M2, 12},
    {ElementType::Float8E5M2FNUZ, 13},
    {ElementType::Float8E8M0, 14},
    {ElementType::Float6E2M3, 15},
    {ElementType::Float6E3M2, 16},
    {ElementType::Float4E2M1, 17},
};

[[noreturn]] inline void refuse(const std::string& why) {
  throw Error(ErrorKind::InvalidArgument, "The DLPack tensor " + why + ".");
}

inline DataType data_type_of(ElementType type) {
  for (const auto& [known, code] : kCodes) {
    if (known == type) return {code, static_cast<uint8_t>(bit_width(type)), 1};
  }
  refuse("cannot hold elements of type " + std::string(name_of(type)));
}

// PyTorch has float4 only in pairs: one element with two lanes is two neighbours on the last axis.
inline bool can_pair(ElementType type) { return type == ElementType::Float4E2M1; }

inline ElementType element_type_of(DataType given) {
  for (const auto& [type, code] : kCodes) {
    const bool lanes_fit = given.lanes == 1 || (given.lanes == 2 && can_pair(type));
    if (given.code == code && given.bits == bit_width(type) && lanes_fit) return type;
  }
  refuse("has an element type that ONNX lacks: code " + std::to_string(given.code) + ", " +
         std::to_string(given.bits) + " bits, " + std::to_string(given.lanes) + " lanes");
}

inline std::vector<int64_t> dense_strides(Dimensions shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

// No step is ever taken along an axis of size 1, or in an empty tensor, so any stride will do.
inline bool is_dense(Dimensions shape, const int64_t* strides) {
  if (element_count(shape) == 0 || !strides) return true;
  const std::vector<int64_t> dense = dense_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

// Null unless the capsule is of this kind and has not been consumed.
template <typename Managed>
Managed* content(py::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), Managed::kName)) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
}

template <typename Managed>
void release(void* pointer) {
  auto* managed = static_cast<Managed*>(pointer);
  py::error_scope pending;  // The deleter may run Python while an exception is on its way up.
  if (managed && managed->deleter) managed->deleter(managed);
}

template <typename Managed>
py::object export_as(const Tensor& tensor, View view, uint64_t flags) {
  struct Export {
    Managed managed;
    Tensor tensor;
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
  };
  std::vector<int64_t> shape(tensor.shape.begin(), tensor.shape.end());
  if (can_pair(tensor.element_type) && !shape.empty() && shape.back() % 2 == 0) {
    view.type.lanes = 2;
    shape.back() /= 2;
  }
  std::unique_ptr<Export> kept(new Export{{}, tensor, shape, dense_strides(shape)});
  view.shape = kept->shape.data();
  view.strides = kept->strides.data();
  Managed& managed = kept->managed;
  managed.view = view;
  managed.context = kept.get();
  // Any thread may call this at any time: a buffer takes the GIL itself, if it can and must.
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  if constexpr (std::is_same_v<Managed, Versioned>) managed.flags = flags;

  const auto unconsumed = [](PyObject* capsule) { release<Managed>(content<Managed>(capsule)); };
  PyObject* capsule = PyCapsule_New(&managed, Managed::kName, unconsumed);
  if (!capsule) throw py::error_already_set();
  kept.release();
  return py::reinterpret_steal<py::object>(capsule);
}

inline py::object export_tensor(const Tensor& tensor, uintptr_t address,
                                std::pair<int32_t, int32_t> device, bool versioned, bool copied) {
  View view{};
  view.data = reinterpret_cast<void*>(address);
  std::tie(view.device_type, view.device_id) = device;
  view.rank = static_cast<int32_t>(tensor.shape.size());
  view.type = data_type_of(tensor.element_type);
  const uint64_t flags = (tensor.buffer->read_only ? kReadOnly : 0) | (copied ? kCopied : 0);
  return versioned ? export_as<Versioned>(tensor, view, flags)
                   : export_as<Unversioned>(tensor, view, flags);
}

inline py::object describe_view(const View& view, uint64_t flags) {
  if (view.rank < 0 || (view.rank && !view.shape)) refuse("has no valid shape");
  const ElementType type = element_type_of(view.type);
  if (is_packed(type) && (flags & kPaddedToBytes)) {
    refuse("pads each " + std::string(name_of(type)) + " to a byte, where ONNX packs them");
  }
  std::vector<int64_t> shape(view.shape, view.shape + view.rank);
  if (element_count(shape) && !view.data) refuse("has elements, but a null pointer");
  std::optional<std::vector<int64_t>> strides;
  if (!is_dense(shape, view.strides)) strides.emplace(view.strides, view.strides + view.rank);
  if (view.type.lanes == 2) {
    if (shape.empty()) shape.push_back(1);
    if (__builtin_mul_overflow(shape.back(), 2, &shape.back())) refuse("has no valid shape");
  }
  return py::make_tuple(types().members[static_cast<int>(type)], shape, strides,
                        reinterpret_cast<uintptr_t>(view.data) + view.byte_offset,
                        std::pair(view.device_type, view.device_id), (flags & kReadOnly) != 0);
}

inline py::object describe(py::handle capsule) {
  if (const auto* managed = content<Unversioned>(capsule)) return describe_view(managed->view, 0);
  const auto* managed = content<Versioned>(capsule);
  if (!managed) return py::none();
  if (managed->version.major != Version().major) {
    refuse("is of version " + std::to_string(managed->version.major) + ", and only 1 is known");
  }
  return describe_view(managed->view, managed->flags);
}

template <typename Managed>
py::object consume_as(py::handle capsule, Managed* managed) {
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  return py::capsule(managed, &release<Managed>);
}

inline py::object consume(py::handle capsule) {
  if (auto* managed = content<Unversioned>(capsule)) return consume_as(capsule, managed);
  if (auto* managed = content<Versioned>(capsule)) return consume_as(capsule, managed);
  refuse("has already been consumed");
}

}  // namespace ortcore::python::dlpack

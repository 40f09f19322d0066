// What one of a partition's values holds during a run.
#pragma once

#include "engine/checks.h"
#include "engine/types.h"

namespace ortcore::cpu {

struct Storage;

// How a slot's bytes are ordered. Its shape is always the one that ONNX gives it.
enum class Layout : uint8_t {
  Plain,         // Row-major.
  ChannelsLast,  // A shape [N, C, spatial...] lies in memory as [N, spatial..., C].
  Opaque,        // Not a tensor: a sequence, a map, a sparse tensor or an empty optional.
};

struct Slot {
  ElementType type = ElementType::Undefined;
  Layout layout = Layout::Opaque;
  int64_t size = 0;            // In elements.
  std::byte* bytes = nullptr;  // Aligned for one element at least. Never null in a tensor.
  Storage* storage = nullptr;  // Null for a weight, which outlives the run.
  Shape shape;

  size_t rank() const { return shape.size(); }
  size_t nbytes() const { return (static_cast<size_t>(size) * slot_bits(type) + 7) / 8; }

  // Returns the stride of each axis of `shape` in this layout, in elements.
  Shape strides() const;

  // Returns the size of one element in bytes. Refuses types that are packed several to a byte.
  size_t width() const {
    if (slot_bits(type) < 8) refuse("it does not take ", type);
    return slot_bits(type) / 8;
  }

  void require(ElementType expected) const {
    if (type != expected) refuse("an operand is ", type, " where ", expected, " was expected");
  }

  // Refuses any other element type, so no model can make a step misread its operands.
  template <typename T>
  const T* data() const {
    require(kTypeOf<T>);
    return reinterpret_cast<const T*>(bytes);
  }
  template <typename T>
  T* data() {
    require(kTypeOf<T>);
    return reinterpret_cast<T*>(bytes);
  }

  template <typename T>
  T scalar() const {
    require_one_element();
    return *data<T>();
  }
  void require_one_element() const {
    if (size != 1) refuse("an operand has the shape ", shape, " where one element was expected");
  }

  // The elements, or the only element, of an int64 or int32 tensor.
  Shape integers() const;
  int64_t integer() const;
};

}  // namespace ortcore::cpu

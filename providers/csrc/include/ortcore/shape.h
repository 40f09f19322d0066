// Sizes of dense tensors, with every product checked for overflow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "ortcore/element_type.h"
#include "ortcore/error.h"

namespace ortcore {

using Dimensions = std::span<const int64_t>;

// "[2, 3]".
inline std::string to_string(Dimensions shape) {
  std::string text = "[";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += axis ? ", " : "";
    text += std::to_string(shape[axis]);
  }
  return text + "]";
}

// Refuses a negative dimension, and a shape whose non-zero dimensions multiply past 2^56. That
// bound leaves room to count the bits of the widest element, and keeps every stride in range.
inline int64_t element_count(Dimensions shape) {
  constexpr int64_t kLimit = int64_t{1} << 56;
  int64_t product = 1;
  bool empty = false;
  for (int64_t size : shape) {
    if (size < 0) {
      throw Error(ErrorKind::InvalidArgument,
                  "The shape " + to_string(shape) + " has a negative dimension.");
    }
    empty |= size == 0;
    if (size && (__builtin_mul_overflow(product, size, &product) || product > kLimit)) {
      throw Error(ErrorKind::InvalidArgument,
                  "The shape " + to_string(shape) + " overflows: its size is past 2^56 elements.");
    }
  }
  return empty ? 0 : product;
}

inline size_t byte_count(ElementType type, Dimensions shape) {
  return (static_cast<size_t>(element_count(shape)) * bit_width(type) + 7) / 8;
}

}  // namespace ortcore

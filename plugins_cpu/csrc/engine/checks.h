// How a step refuses its operands, and the checked arithmetic that steps share.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "engine/small_vector.h"
#include "ortcore/shape.h"

namespace ortcore::cpu {

// A part of a message. It is formatted only once there is an error.
class Phrase {
 public:
  Phrase(const char* text) : kind_(Kind::Text), text_(text) {}
  Phrase(std::string_view text) : kind_(Kind::Text), text_(text) {}
  Phrase(const std::string& text) : kind_(Kind::Text), text_(text) {}
  Phrase(ElementType type) : Phrase(name_of(type)) {}
  Phrase(std::integral auto number) : kind_(Kind::Integer), integer_(number) {}
  Phrase(double number) : kind_(Kind::Real), real_(number) {}
  Phrase(Dimensions list) : kind_(Kind::List), list_(list) {}
  Phrase(const Shape& list) : Phrase(Dimensions(list)) {}

  std::string str() const;

 private:
  enum class Kind { Text, Integer, Real, List } kind_;
  union {
    std::string_view text_;
    int64_t integer_;
    double real_;
    Dimensions list_;
  };
};

[[noreturn]] void refuse_with(std::initializer_list<Phrase> phrases);

// Throws InvalidArgument. Say what came and what was expected, in lower case and with no full
// stop: the engine adds the node, and its inputs' types and shapes.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  refuse_with({Phrase(parts)...});
}

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum;
  if (__builtin_add_overflow(a, b, &sum)) refuse("the size ", +a, " + ", +b, " overflows");
  return sum;
}

inline int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) refuse("the size ", +a, " x ", +b, " overflows");
  return product;
}

// An axis counted from the front, given one that may count from the back.
inline size_t checked_axis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) refuse("axis ", +axis, " is out of range for rank ", +rank);
  return axis < 0 ? axis + count : axis;
}

// The same for several axes, none of which may repeat.
Shape checked_axes(Dimensions axes, size_t rank);

// A position along an axis of `size` elements, given one that may count from the back.
inline int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) {
    refuse("index ", +index, " is out of range for an axis of size ", +size);
  }
  return index < 0 ? index + size : index;
}

// For any part of a slot's shape, whose products are known not to overflow.
inline int64_t product(Dimensions sizes) {
  int64_t result = 1;
  for (int64_t size : sizes) result *= size;
  return result;
}

// Row-major, in elements.
Shape strides_of(Dimensions shape);

// The shape that NumPy's broadcasting gives.
Shape broadcast_shapes(Dimensions a, Dimensions b);

// The strides at which to read a tensor of `shape` as one of `rank` axes: zero where it repeats.
Shape broadcast_strides(Dimensions shape, size_t rank);

}  // namespace ortcore::cpu

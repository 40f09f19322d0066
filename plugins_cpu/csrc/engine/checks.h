// Error reporting for invalid operands, and the overflow-checked arithmetic that steps share.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "engine/small_vector.h"
#include "ortcore/shape.h"

namespace ortcore::cpu {

// A part of a message. It is formatted only once there is an error.
class MessagePart {
 public:
  MessagePart(const char* text) : kind_(Kind::Text), text_(text) {}
  MessagePart(std::string_view text) : kind_(Kind::Text), text_(text) {}
  MessagePart(const std::string& text) : kind_(Kind::Text), text_(text) {}
  MessagePart(ElementType type) : MessagePart(name_of(type)) {}
  MessagePart(std::integral auto number) : kind_(Kind::Integer), integer_(number) {}
  MessagePart(double number) : kind_(Kind::Real), real_(number) {}
  MessagePart(Dimensions list) : kind_(Kind::List), list_(list) {}
  MessagePart(const Shape& list) : MessagePart(Dimensions(list)) {}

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

[[noreturn]] void refuse_with(std::initializer_list<MessagePart> phrases);

// Throws InvalidArgument. Say what came and what was expected, in lower case and with no full
// stop: the engine adds the node, and its inputs' types and shapes.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  refuse_with({MessagePart(parts)...});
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

// Normalises an axis that may be negative, and checks its range.
inline size_t checked_axis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) refuse("axis ", +axis, " is out of range for rank ", +rank);
  return axis < 0 ? axis + count : axis;
}

// Normalises several axes, and checks that none repeats.
Shape checked_axes(Dimensions axes, size_t rank);

// Normalises an index into an axis of `size` elements, which may be negative.
inline int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) {
    refuse("index ", +index, " is out of range for an axis of size ", +size);
  }
  return index < 0 ? index + size : index;
}

// Multiplies some of a slot's dimensions without a check, since they are known not to overflow.
inline int64_t product(Dimensions sizes) {
  int64_t result = 1;
  for (int64_t size : sizes) result *= size;
  return result;
}

// Returns row-major strides, in elements.
Shape strides_of(Dimensions shape);

// The shape that NumPy's broadcasting gives.
Shape broadcast_shapes(Dimensions a, Dimensions b);

// The strides at which to read a tensor of `shape` as one of `rank` axes: zero where it repeats.
Shape broadcast_strides(Dimensions shape, size_t rank);

}  // namespace ortcore::cpu

#include "engine/checks.h"

#include <cstdio>

namespace ortcore::cpu {

std::string MessagePart::str() const {
  if (kind_ == Kind::Text) return std::string(text_);
  if (kind_ == Kind::Integer) return std::to_string(integer_);
  if (kind_ == Kind::List) return to_string(list_);
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", real_);
  return digits;
}

void refuse_with(std::initializer_list<MessagePart> phrases) {
  std::string message;
  for (const MessagePart& phrase : phrases) message += phrase.str();
  throw Error(ErrorKind::InvalidArgument, message);
}

Shape checked_axes(Dimensions axes, size_t rank) {
  Shape result, seen(rank, 0);
  for (int64_t axis : axes) {
    result.push_back(checked_axis(axis, rank));
    if (seen[result.back()]++) refuse("the axes ", axes, " name axis ", result.back(), " twice");
  }
  return result;
}

Shape strides_of(Dimensions shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

Shape broadcast_shapes(Dimensions a, Dimensions b) {
  const Dimensions shorter = a.size() < b.size() ? a : b;
  Shape result(a.size() < b.size() ? b : a);
  int64_t* size = result.end() - shorter.size();
  for (int64_t other : shorter) {
    if (*size == 1) *size = other;
    if (other != 1 && other != *size) refuse("the shapes ", a, " and ", b, " do not broadcast");
    ++size;
  }
  return result;
}

Shape broadcast_strides(Dimensions shape, size_t rank) {
  Shape strides(rank, 0);
  int64_t stride = 1;
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t size = shape[shape.size() - back];
    if (size != 1) strides[rank - back] = stride;
    stride *= size;
  }
  return strides;
}

}  // namespace ortcore::cpu

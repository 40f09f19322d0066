#include "engine/slot.h"

namespace ortcore::cpu {

Shape Slot::strides() const {
  Shape result = strides_of(shape);
  if (layout == Layout::ChannelsLast && rank() > 2) {
    result[1] = 1;
    for (size_t axis = 2; axis < rank(); ++axis) result[axis] *= shape[1];
  }
  return result;
}

Shape Slot::integers() const {
  if (type != ElementType::Int32) return Shape(Dimensions(data<int64_t>(), size));
  Shape result;
  for (int32_t value : std::span(data<int32_t>(), size)) result.push_back(value);
  return result;
}

int64_t Slot::integer() const {
  return type == ElementType::Int32 ? scalar<int32_t>() : scalar<int64_t>();
}

}  // namespace ortcore::cpu

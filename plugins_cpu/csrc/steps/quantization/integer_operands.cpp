#include "steps/quantization/integer_operands.h"

#include <cmath>
#include <limits>

#include "engine/helper.h"

namespace ortcore::cpu {

uint8_t flip_to(ElementType wanted, ElementType given) {
  if (given != ElementType::Int8 && given != ElementType::UInt8) {
    refuse("an operand is ", given, " where int8 or uint8 was expected");
  }
  return given == wanted ? 0 : 128;
}

PerLine<int32_t> zero_points(Call& call, const Slot* zero, ElementType wanted, ElementType given) {
  const uint8_t flip = flip_to(wanted, given);
  if (!zero && !flip) return {};
  if (zero) zero->require(given);
  const int64_t count = zero ? zero->size : 1;
  int32_t *values = call.scratch<int32_t>(count), any = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t byte = (zero ? bytes_of(*zero)[i] : 0) ^ flip;
    any |= values[i] = wanted == ElementType::Int8 ? int8_t(byte) : byte;
  }
  return any ? PerLine<int32_t>{values, count != 1} : PerLine<int32_t>{};
}

const Slot* one_or_each(const Slot* parameter, int64_t count, const char* name) {
  if (parameter && parameter->size != 1 && !(parameter->shape == Shape{count})) {
    refuse(name, " has the shape ", parameter->shape, " where one element or [", count,
           "] was expected");
  }
  return parameter;
}

DynamicParameters::DynamicParameters(const Range& range) {
  // Any scale suits a tensor of zeros, except the scale of zero that the formula gives.
  scale = range.high == range.low ? 1 : (range.high - range.low) / 255;
  // No quantised value stands for NaN, so the scale propagates it to whatever is computed next.
  if (range.has_nan) scale = std::numeric_limits<float>::quiet_NaN();
  zero = uint8_t(std::fmin(std::fmax(std::nearbyint(-range.low / scale), 0.0f), 255.0f));
}

void set_bias(IntegerGemm& gemm, const Slot* bias) {
  if (bias && bias->type == ElementType::Int32) {
    gemm.integer_bias = per_line<int32_t>(bias);
  } else {
    gemm.bias = per_line<float>(bias);
  }
}

void set_result(IntegerGemm& gemm, ElementType type, const Slot* scale, const Slot* zero) {
  if (type == ElementType::Int32 || type == ElementType::Float32) {
    gemm.result = type == ElementType::Int32 ? IntegerResult::Int32 : IntegerResult::Float32;
    return;
  }
  dispatch(Types<int8_t, uint8_t>(), type, [&]<typename T>(T) {
    gemm.result = std::is_signed_v<T> ? IntegerResult::Int8 : IntegerResult::UInt8;
    if (scale) gemm.y_scale = scale->scalar<float>();
    if (zero) gemm.y_zero = zero->scalar<T>();
  });
}

int64_t checked_packed_bytes(int64_t depth, int64_t columns, int64_t count) {
  if (depth < 0 || columns < 0) refuse("a matrix cannot be ", depth, " x ", columns);
  // Bounds what padding and headers add.
  checked_multiply(checked_add(depth, 256), checked_add(columns, kStripWidth));
  return checked_multiply(packed_integer_bytes(depth, columns), count);
}

namespace {

// With no arrays, returns the size of the packed form. With two, packs the first into the second.
// It holds `count` matrices of depth x columns, or their transposes.
int64_t pack_integer_weights(Helper::Arrays arrays, const Attributes& settings) {
  const int64_t depth = settings.integer("depth"), columns = settings.integer("columns");
  const int64_t count = settings.integer("count");
  const int64_t nbytes = checked_packed_bytes(depth, columns, count);
  if (arrays.empty()) return nbytes;
  if (arrays.size() != 2 || std::ssize(arrays[1]) != nbytes ||
      std::ssize(arrays[0]) != checked_multiply(depth * columns, count)) {
    refuse("the arrays do not fit ", count, " matrices of ", depth, " x ", columns);
  }
  const bool transposed = settings.flag("transposed");
  for (int64_t index = 0; index < count; ++index) {
    pack_integers(reinterpret_cast<const uint8_t*>(arrays[0].data()) + index * depth * columns,
                  transposed ? 1 : columns, transposed ? depth : 1,
                  flip_to(ElementType::Int8, ElementType(settings.integer("type"))), depth, columns,
                  arrays[1].data() + nbytes / count * index, int(settings.integer("threads")));
  }
  return nbytes;
}

const Helper kPack("pack_integer_weights", pack_integer_weights);

}  // namespace
}  // namespace ortcore::cpu

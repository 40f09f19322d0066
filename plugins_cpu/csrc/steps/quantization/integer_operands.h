// What the integer matmuls and convolutions share: reading bytes, zero points and results.
//
// The kernels take an unsigned A and a signed B. The other types have their top bit flipped, which
// moves every value by 128, and their zero points move with them.
#pragma once

#include "engine/step.h"
#include "kernels/quantization.h"
#include "math/integer_gemm.h"

namespace ortcore::cpu {

inline const uint8_t* bytes_of(const Slot& slot) {
  return reinterpret_cast<const uint8_t*>(slot.bytes);
}

// What to xor int8 or uint8 elements with, to make them of the type `wanted`.
uint8_t flip_to(ElementType wanted, ElementType given);

// The zero points of an operand of type `given` once it is flipped; null if all are zero.
PerLine<int32_t> zero_points(Call& call, const Slot* zero, ElementType wanted, ElementType given);

template <typename T>
PerLine<T> per_line(const Slot* values) {
  if (!values) return {};
  return {values->data<T>(), values->size != 1};
}

// Refuses a parameter that is neither one number nor a vector of `count`.
const Slot* one_or_each(const Slot* parameter, int64_t count, const char* name);

// The scale and zero point with which uint8 values cover a range that includes zero.
struct DynamicParameters {
  explicit DynamicParameters(const Range& range);

  float scale;
  uint8_t zero;
};

// Sets a bias, which is added to the sums if it is int32, and to the scaled sums if it is float32.
void set_bias(IntegerGemm& gemm, const Slot* bias);

// Sets the kind of result, with the scale and zero point of one that is quantised.
void set_result(IntegerGemm& gemm, ElementType type, const Slot* scale, const Slot* zero);

// Returns the same matmul, with its per-column parameters starting at column `first`.
inline IntegerGemm columns_from(IntegerGemm gemm, int64_t first) {
  gemm.b_zero = gemm.b_zero.from(first);
  gemm.b_scale = gemm.b_scale.from(first);
  gemm.integer_bias = gemm.integer_bias.from(first);
  gemm.bias = gemm.bias.from(first);
  return gemm;
}

// As `packed_integer_bytes`, but it refuses sizes that could overflow.
int64_t checked_packed_bytes(int64_t depth, int64_t columns, int64_t count = 1);

}  // namespace ortcore::cpu

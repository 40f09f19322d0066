// A borrowed float32 matrix of any strides.
#pragma once

#include <cstdint>

namespace ortcore::cpu {

// Strides count elements. Transposing swaps them, and a stride of zero broadcasts.
struct Matrix {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  // Always inlined, because kernels of every instruction set call them.
  [[gnu::always_inline]] Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  [[gnu::always_inline]] Matrix transposed() const { return {data, column_stride, row_stride}; }
};

}  // namespace ortcore::cpu

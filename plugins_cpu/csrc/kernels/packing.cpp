#include "kernels/packing.h"

#include "simd/loops.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// Swaps the off-diagonal quarters of the square, then of each quarter, and so on.
ORTCORE_INLINE void transpose(Floats (&square)[kLanes]) {
  const Integers lanes = lane_numbers();
  ORTCORE_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const Integers upper = (lanes & half) != 0 ? lanes - half + kLanes : lanes;
    ORTCORE_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (row & half) continue;
      const Floats a = square[row], b = square[row + half];
      square[row] = shuffle(a, b, upper);
      square[row + half] = shuffle(a, b, upper + half);
    }
  }
}

// Copies at most kLanes x kLanes elements of a matrix whose columns are contiguous.
ORTCORE_INLINE void copy_square(Matrix source, int64_t rows, int64_t columns, float* target,
                                int64_t target_stride) {
  Floats square[kLanes];
  ORTCORE_UNROLL
  for (int j = 0; j < kLanes; ++j) {
    const float* column = source.from(0, smaller(j, columns - 1)).data;
    square[j] = rows == kLanes ? load(column) : load_first(column, rows);
  }
  transpose(square);
  for (int i = 0; i < kLanes && i < rows; ++i) {
    float* row = target + i * target_stride;
    columns == kLanes ? store(row, square[i]) : store_first(row, square[i], columns);
  }
}

void copy(Matrix source, int64_t rows, int64_t columns, float* target, int64_t target_stride) {
  if (source.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      transform(
          target + i * target_stride, columns, [](Floats v) { return v; }, source.from(i, 0).data);
    }
  } else if (source.row_stride == 1) {
    for (int64_t i = 0; i < rows; i += kLanes) {
      for (int64_t j = 0; j < columns; j += kLanes) {
        float* corner = target + i * target_stride + j;
        if (i + kLanes <= rows && j + kLanes <= columns) {
          copy_square(source.from(i, j), kLanes, kLanes, corner, target_stride);
        } else {
          copy_square(source.from(i, j), smaller(kLanes, rows - i), smaller(kLanes, columns - j),
                      corner, target_stride);
        }
      }
    }
  } else {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) target[i * target_stride + j] = *source.from(i, j).data;
    }
  }
}

void pack(Matrix source, int64_t rows, int64_t columns, float* packed) {
  // A row-major source is read in bands, so that the panels share its pages and cache lines.
  const int64_t band = source.column_stride == 1 ? 16 : rows;
  for (int64_t top = 0; top < rows; top += band) {
    const int64_t height = smaller(band, rows - top);
    for (int64_t left = 0; left < columns; left += kPanelWidth) {
      const Matrix part = source.from(top, left);
      const int64_t width = smaller(kPanelWidth, columns - left);
      float* target = packed + left * rows + top * kPanelWidth;
      if (width == kPanelWidth && source.column_stride == 1) {
        for (int64_t i = 0; i < height; ++i) {
          for (int j = 0; j < kPanelWidth; j += kLanes) {
            store(target + i * kPanelWidth + j, load(part.from(i, 0).data + j));
          }
        }
        continue;
      }
      if (width < kPanelWidth) __builtin_memset(target, 0, height * kPanelWidth * sizeof(float));
      copy(part, height, width, target, kPanelWidth);
    }
  }
}

}  // namespace

constinit const PackingKernels packing_kernels = {kPanelWidth, pack, copy};

}  // namespace ortcore::cpu::ORTCORE_ISA

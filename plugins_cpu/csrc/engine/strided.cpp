#include "engine/strided.h"

#include <algorithm>

#include "engine/types.h"
#include "engine/walk.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Sixteen float32 fill a cache line, so a tile uses whole lines on both sides.
constexpr int64_t kTile = 16;

void transpose_4x4(uint32_t* to, int64_t to_stride, const uint32_t* from, int64_t from_stride) {
  using Lanes = uint32_t __attribute__((vector_size(16)));
  Lanes in[4];
  for (int row = 0; row < 4; ++row) std::memcpy(&in[row], from + row * from_stride, sizeof(Lanes));
  const Lanes low_01 = __builtin_shufflevector(in[0], in[1], 0, 4, 1, 5);
  const Lanes low_23 = __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5);
  const Lanes high_01 = __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7);
  const Lanes high_23 = __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7);
  const Lanes out[] = {__builtin_shufflevector(low_01, low_23, 0, 1, 4, 5),
                       __builtin_shufflevector(low_01, low_23, 2, 3, 6, 7),
                       __builtin_shufflevector(high_01, high_23, 0, 1, 4, 5),
                       __builtin_shufflevector(high_01, high_23, 2, 3, 6, 7)};
  for (int row = 0; row < 4; ++row) std::memcpy(to + row * to_stride, &out[row], sizeof(Lanes));
}

// to[row][column] = from[column][row].
template <typename T>
void transpose_tile(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t rows,
                    int64_t columns) {
  for (int64_t row = 0; row < rows;) {
    int64_t column = 0, height = 1;
    if constexpr (sizeof(T) == 4) {
      if (row + 4 <= rows) height = 4;
      for (; height == 4 && column + 4 <= columns; column += 4) {
        transpose_4x4(to + row * to_stride + column, to_stride, from + column * from_stride + row,
                      from_stride);
      }
    }
    for (; height--; ++row) {
      for (int64_t rest = column; rest < columns; ++rest) {
        to[row * to_stride + rest] = from[rest * from_stride + row];
      }
    }
  }
}

// The target is contiguous along the walk's last axis, and the source along `across`.
template <typename T>
void copy_tiles(T* to, const T* from, const Walk<2>& walk, size_t across, int threads) {
  const auto& axes = walk.axes();
  const int64_t rows = axes[across].size, to_stride = axes[across].strides[0];
  const int64_t columns = axes.back().size, from_stride = axes.back().strides[1];
  // Besides the two offsets, the walk over tiles tracks each tile's first row and column.
  Shape shape, strides[4];
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const bool is_last = axis + 1 == axes.size();
    const int64_t step = axis == across || is_last ? kTile : 1;
    shape.push_back((axes[axis].size + step - 1) / step);
    for (int n : {0, 1}) strides[n].push_back(axes[axis].strides[n] * step);
    strides[2].push_back(axis == across ? kTile : 0);
    strides[3].push_back(is_last ? kTile : 0);
  }
  const Walk<4> tiles(shape, {strides[0], strides[1], strides[2], strides[3]});
  const int64_t grain = grain_for(kTile * kTile * sizeof(T));
  parallel_for(threads, tiles.count(), grain, [&](int64_t begin, int64_t end) {
    tiles.rows(begin, end, [&](int64_t, int64_t length, Walk<4>::Offsets at) {
      while (length--) {
        transpose_tile(to + at[0], to_stride, from + at[1], from_stride,
                       std::min(kTile, rows - at[2]), std::min(kTile, columns - at[3]));
        for (int n = 0; n < 4; ++n) at[n] += tiles.steps()[n];
      }
    });
  });
}

template <typename T>
void copy_elements(T* to, const T* from, const Walk<2>& walk, int threads) {
  const int64_t to_step = walk.steps()[0], from_step = walk.steps()[1];
  if (to_step == 1 && from_step > 1) {
    for (size_t axis = 0; axis + 1 < walk.axes().size(); ++axis) {
      if (walk.axes()[axis].strides[1] == 1) return copy_tiles(to, from, walk, axis, threads);
    }
  }
  parallel_for(threads, walk.count(), kGrainNbytes / sizeof(T), [&](int64_t begin, int64_t end) {
    walk.rows(begin, end, [=](int64_t, int64_t length, const Walk<2>::Offsets& at) {
      T* target = to + at[0];
      const T* source = from + at[1];
      if (to_step == 1 && from_step == 1) {
        std::memcpy(target, source, length * sizeof(T));
      } else if (to_step == 1 && from_step == 0) {
        std::fill_n(target, length, T(*source));
      } else {
        for (int64_t i = 0; i < length; ++i) target[i * to_step] = source[i * from_step];
      }
    });
  });
}

}  // namespace

void copy_bytes(std::byte* to, const std::byte* from, size_t nbytes, int threads) {
  parallel_for(threads, nbytes, kGrainNbytes, [=](int64_t begin, int64_t end) {
    std::memcpy(to + begin, from + begin, end - begin);
  });
}

void copy_strided(std::byte* to, Dimensions to_strides, const std::byte* from,
                  Dimensions from_strides, size_t width, Dimensions shape, int threads) {
  if (product(shape) == 0) return;
  const Walk<2> walk(shape, {to_strides, from_strides});
  dispatch_width(width, [&]<typename T>(T) {
    copy_elements(reinterpret_cast<T*>(to), reinterpret_cast<const T*>(from), walk, threads);
  });
}

}  // namespace ortcore::cpu

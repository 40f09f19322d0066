// Float32 matmul kernels for weights of a few bits, with a scale for each block of depth.
// math/block_gemm.h splits a whole matmul into calls of these and of kernels/block_dot.h.
#pragma once

#include "kernels/gemm.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// How a weight is stored. Each format is a row in the tables of kernels.
enum class BlockFormat {
  Int2,  // An unsigned integer, from which the zero point is subtracted.
  Int4,
  Int8,
  Lookup4,  // An index into `BlockLayout::levels`.
};
inline constexpr int kBlockFormats = 4;

[[gnu::always_inline]] constexpr int bits_of(BlockFormat format) {
  constexpr int kBits[kBlockFormats] = {2, 4, 8, 4};
  return kBits[static_cast<int>(format)];
}

// A packed matrix is a sequence of panels, each two vectors wide, and a panel is a sequence of
// blocks. A block holds its columns' scales, their zero points, and then their weights, so a matmul
// reads memory in one forward stream.
//
// Weights come in rows of one 32-bit word for each column. A word holds consecutive steps of depth,
// the first in its low bits. A row of bfloat16 scales or zero points is one vector of words, whose
// low halves are the first columns, and whose high halves are the rest.
struct BlockLayout {
  BlockFormat format = BlockFormat::Int4;
  int64_t block_size = 32;  // A multiple of 16.
  int scale_bits = 32;      // 32 for float32, or 16 for bfloat16.
  int zero_bits = 0;        // The same, or 0 if every zero point is the middle of the range.
  float levels[16] = {};

  // How many bits of a block belong to each column.
  [[gnu::always_inline]] int64_t column_bits() const {
    return scale_bits + zero_bits + block_size * bits_of(format);
  }
};

// Sums that a kernel has left in contiguous scratch memory, and where they are to go.
struct BlockTile {
  float* sums;
  int64_t rows, columns;
  int64_t width;  // The length of a row of `sums`: a whole number of vectors.
  float* y;       // Null to leave the results in `sums`.
  int64_t y_stride;
};

struct BlockWeightKernels {
  int panel_width;

  struct Format {
    // Multiplies `a` by the whole panel, without expanding the weights in memory. `a` holds a whole
    // number of blocks.
    void (*multiply_row)(const BlockLayout& layout, const uint32_t* panel, const float* a,
                         int64_t blocks, float* y);
    // Writes rows [first, first + count) of the panel as floats. Both are multiples of 16.
    void (*expand)(const BlockLayout& layout, const uint32_t* panel, int64_t first, int64_t count,
                   float* y, int64_t y_stride);
  } formats[kBlockFormats];

  // y = activation(sums + bias + addend) * factors. `factors` is laid out like the sums, or null.
  void (*finish)(const BlockTile& tile, const Epilogue& epilogue, const float* factors);
};

ORTCORE_KERNEL_FAMILY(BlockWeightKernels, block_weight_kernels)

}  // namespace ortcore::cpu

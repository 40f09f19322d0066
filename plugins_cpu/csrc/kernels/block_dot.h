// Matmul kernels that quantise their float32 activations to int8, and take integer dot products
// with the weights of kernels/block_weights.h.
#pragma once

#include "kernels/block_weights.h"

namespace ortcore::cpu {

// Consecutive activations of one row that share a scale. A block of weights spans whole groups.
struct ActivationGroup {
  static constexpr int kSize = 32;

  int8_t values[kSize];  // From -127 to 127, in the order in which a word's weights are unpacked.
  float scale;           // NaN if any of the activations is not finite.
  float sum;             // The sum of the values.
  int32_t start;  // What a dot product starts from, to subtract a zero point in the range's middle.
};

// Quantised rows are stored in tiles of `tile_rows` rows, of which the last may be shorter. A tile
// holds the first group of each of its rows, then the second group of each, and so on.
struct BlockDotKernels {
  int tile_rows;

  // Multiplies quantised rows by one panel, and writes `panel_width` sums for each row.
  using Multiply = void (*)(const BlockLayout& layout, const uint32_t* panel,
                            const ActivationGroup* a, int64_t rows, int64_t groups, float* sums);

  // A kernel is null where the format has none that is faster than float32.
  struct Format {
    // Quantises one tile of contiguous rows.
    void (*quantize)(const float* a, int64_t rows, int64_t depth, ActivationGroup* tile);
    Multiply with_fused_dot;  // Needs VNNI, or Arm's dot product instruction.
    Multiply without_fused_dot;
  } formats[kBlockFormats];
};

ORTCORE_KERNEL_FAMILY(BlockDotKernels, block_dot_kernels)

}  // namespace ortcore::cpu

// Float32 matmuls with weights of 2, 4 or 8 bits that have a scale for each block of depth.
#pragma once

#include "simd/isa.h"

namespace ortcore::cpu {

// One panel, as wide as the float GEMM's. Each array has rows of one element for each column.
struct BlockPanel {
  const uint32_t* words;  // Each holds consecutive steps of depth, the first in its low bits.
  const float* scales;
  const float* zeros;  // Null if every zero point is the middle of the range.
  int bits;
  int64_t block_size;  // A multiple of 16.
};

struct BlockWeightKernels {
  // Multiplies `a` by the whole panel, without expanding the weights in memory. `a` holds a whole
  // number of blocks.
  void (*multiply_row)(const BlockPanel& panel, const float* a, int64_t blocks, float* y);
  // Writes rows [first, first + count) of the panel as floats. Both are multiples of 16.
  void (*expand)(const BlockPanel& panel, int64_t first, int64_t count, float* y);
};

ORTCORE_KERNEL_FAMILY(BlockWeightKernels, block_weight_kernels)

}  // namespace ortcore::cpu

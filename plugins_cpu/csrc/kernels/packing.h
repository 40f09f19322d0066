// Packs matrices into the layouts that the GEMM kernels read.
#pragma once

#include "kernels/matrix.h"
#include "simd/isa.h"

namespace ortcore::cpu {

struct PackingKernels {
  // A packed matrix is a sequence of row-major panels of this many columns, the last zero-padded.
  int panel_width;
  void (*pack)(Matrix source, int64_t rows, int64_t columns, float* packed);
  // Writes `source` row-major, its rows `target_stride` apart. Fast if either of its strides is 1.
  void (*copy)(Matrix source, int64_t rows, int64_t columns, float* target, int64_t target_stride);
};

ORTCORE_KERNEL_FAMILY(PackingKernels, packing_kernels)

}  // namespace ortcore::cpu

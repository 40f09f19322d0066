// Indirect GEMM, on the calling thread: the rows of A are gathered through a table of pointers. A
// convolution computed this way needs no im2col copy of its input.
#pragma once

#include "kernels/elementwise.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// y = activation(a @ b + bias + addend), for one panel of columns. Each row of `a` is several runs
// of `run_length` contiguous elements.
struct IndirectGemm {
  int64_t rows = 0;
  int64_t columns = 0;  // At most one vector more than `panel_width`.
  int64_t runs = 0;
  int64_t run_length = 0;
  const float* const* sources = nullptr;  // Indexed by run, and then by row.
  int64_t source_offset = 0;              // Added to each source pointer.
  const float* b = nullptr;               // Row-major, with `columns` padded to whole vectors.
  const int64_t* run_starts = nullptr;    // For each run, its first row of `b`.
  const int64_t* targets = nullptr;       // For each row, its offset in `y` and in `addend`.
  float* y = nullptr;
  const float* bias = nullptr;    // May be null.
  const float* addend = nullptr;  // May be null, or `y`.
  Unary activation = {};
  bool b_is_finite = false;  // If so, zeros in `a` need not be multiplied.
  // Memory to prefetch during the call. It may point anywhere.
  uintptr_t upcoming = 0;
  int64_t upcoming_bytes = 0;
};

struct ConvolutionKernels {
  int lanes;
  int tile_rows;
  int panel_width;
  void (*multiply)(const IndirectGemm& gemm);
  // Computes a single column, by dot products. `b` is not padded.
  void (*multiply_column)(const IndirectGemm& gemm);
};

ORTCORE_KERNEL_FAMILY(ConvolutionKernels, convolution_kernels)

}  // namespace ortcore::cpu

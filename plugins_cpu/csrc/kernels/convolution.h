// Indirect GEMM, on the calling thread: the rows of A are gathered through a table of pointers. A
// convolution computed this way needs no im2col copy of its input.
#pragma once

#include "kernels/elementwise.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// Looking for zeros in `a` slows a tile down, so it is done ever more seldom while there are few.
struct ZeroSearch {
  static constexpr int64_t kShortestPause = 7, kLongestPause = 63;  // In tiles.

  int64_t wait = 0;                // How many tiles to compute before looking again.
  int64_t pause = kShortestPause;  // The wait after the next search that fails.
};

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
  // If given, zeros in `a` need not be multiplied, for which `b` must be finite. A thread keeps one
  // through all its calls for a layer.
  ZeroSearch* zero_search = nullptr;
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

// Float32 GEMM kernels, on the calling thread. math/gemm.h splits a whole matmul into calls of
// these.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/matrix.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// c = activation(alpha * (a @ b) + bias + addend).
struct Epilogue {
  float alpha = 1;
  const float* bias = nullptr;    // One per column, or null.
  const float* addend = nullptr;  // Row-major, or null. To accumulate, make it `c` itself.
  int64_t addend_stride = 0;
  Unary activation = {};
};

// `a` is rows x depth, `b` is depth x columns, and `c` is row-major.
struct Gemm {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a = {};
  Matrix b = {};
  float* c = nullptr;
  int64_t c_stride = 0;
  Epilogue epilogue = {};
  // Whether `b` is packed in half the bytes, as bfloat16. Each row of a panel is then words whose
  // low halves are its first columns, and whose high halves are the rest.
  bool is_bfloat16 = false;
};

struct GemmKernels {
  int tile_rows;
  int panel_width;
  int row_panels;  // How many panels `multiply_row` reads at once.

  // For at most `panel_width` columns. The rows of `b` are contiguous, and are read up to the next
  // whole vector. Meanwhile, `upcoming_bytes` at `upcoming` are prefetched.
  void (*multiply_panel)(const Gemm& gemm, const void* upcoming, int64_t upcoming_bytes);

  // For one row. `b.data` is the first of as many packed panels as the columns need.
  void (*multiply_row)(const Gemm& gemm);

  // Uses dot products, which suits few rows or columns. The rows of `a` and the columns of `b` are
  // contiguous.
  void (*multiply_by_dots)(const Gemm& gemm);

  // Converts `depth` rows of a bfloat16 panel to float32, exactly.
  void (*widen_panel)(const float* packed, int64_t depth, float* panel);
};

ORTCORE_KERNEL_FAMILY(GemmKernels, gemm_kernels)

}  // namespace ortcore::cpu

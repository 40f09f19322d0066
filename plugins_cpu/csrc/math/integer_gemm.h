// Multithreaded 8-bit matmuls. Every method of computing them is exact.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/integer_gemm.h"

namespace ortcore::cpu {

// Whether this processor has VNNI, or Arm's dot product, for the active instruction set.
bool has_fused_dot();

// The layout depends on `integer_gemm_kernels().panel_width` alone.
int64_t packed_integer_bytes(int64_t depth, int64_t columns);

// Packs b[k * row_stride + j * column_stride] ^ flip, read as signed, into memory aligned to 64.
// A flip of 128 makes unsigned values signed, and takes 128 from each.
void pack_integers(const uint8_t* b, int64_t row_stride, int64_t column_stride, uint8_t flip,
                   int64_t depth, int64_t columns, void* packed, int threads);

// The matmuls have the same rows and depth.
void multiply_integers(std::span<const IntegerGemm> gemms, int threads,
                       bool fused_dot = has_fused_dot());

// A depthwise convolution, as `IntegerGemmKernels::multiply_depthwise` describes it. A has one
// scale and one zero point.
void multiply_depthwise(const IntegerGemm& gemm, int threads, bool fused_dot = has_fused_dot());

}  // namespace ortcore::cpu

// Multithreaded float32 matmuls with weights that stay quantised in blocks.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/block_weights.h"
#include "math/integer_gemm.h"

namespace ortcore::cpu {

// How many bytes `pack_blocks` writes. Matrices of one shape can follow each other at this stride.
int64_t packed_block_nbytes(const BlockLayout& layout, int64_t depth, int64_t columns);

// Each source has one row for each column of the result. A row of `weights` holds a whole number of
// blocks, with the first weight of a byte in its low bits, as in MatMulNBits. `zeros` is read only
// if the layout has zero points. A scale or zero point that is packed as bfloat16 is truncated.
void pack_blocks(const BlockLayout& layout, int64_t depth, int64_t columns,
                 const std::byte* weights, const float* scales, const float* zeros,
                 std::byte* packed, int threads);

// One matrix, and its result: y = activation(a @ weights + bias + addend). `alpha` is not used.
struct BlockMatrix {
  const std::byte* packed = nullptr;  // Aligned to four bytes at least, and best to 64.
  int64_t columns = 0;
  float* y = nullptr;  // Contiguous rows.
  Epilogue epilogue = {};
};

// Matrices that multiply the same activations. They share one quantisation and one parallel loop.
struct BlockGemm {
  BlockLayout layout = {};
  int64_t rows = 0;
  int64_t depth = 0;         // At least one.
  const float* a = nullptr;  // Contiguous rows.
  std::span<const BlockMatrix> matrices = {};
  // If set, there are two matrices of one shape, and the first one's `y` gets the elementwise
  // product of their results, as in SwiGLU.
  bool is_gated = false;
  // Allows `a` to be quantised to int8 where that is faster, as MatMulNBits's accuracy level 4
  // does.
  bool allows_int8 = false;
  bool fused_dot = has_fused_dot();
  // The packed matrix of the next matmul, or both of a gated one, if known. When decoding, threads
  // prefetch their shares of it while they wait, so memory stays busy between the two matmuls.
  std::span<const std::byte> upcoming[2] = {};
};

// How much workspace `multiply_blocks` needs. It depends on no pointer, and not on the matrices.
int64_t block_workspace_nbytes(const BlockGemm& gemm, int threads);

// `workspace` is aligned to 64 bytes.
void multiply_blocks(const BlockGemm& gemm, std::byte* workspace, int threads);

}  // namespace ortcore::cpu

// Multithreaded float32 matmuls, blocked for the caches.
#pragma once

#include <functional>
#include <span>

#include "kernels/gemm.h"

namespace ortcore::cpu {

// How many floats `pack_matrix` writes. The layout depends on `gemm_kernels().panel_width` alone,
// and matrices of whole panels can be put side by side by concatenating their packed forms.
int64_t packed_size(int64_t depth, int64_t columns);

void pack_matrix(Matrix b, int64_t depth, int64_t columns, float* packed, int threads);

// Packs as bfloat16, in half the space, for a `Gemm` that sets `is_bfloat16`. The low 16 bits of
// each element are lost.
void pack_bfloat16_matrix(Matrix b, int64_t depth, int64_t columns, float* packed, int threads);

// `gemm.b.data` comes from one of the packing functions, and its strides are ignored.
void multiply_packed(const Gemm& gemm, int threads);

// The same for several matmuls that share `a`, as if their matrices stood side by side.
void multiply_packed(std::span<const Gemm> gemms, int threads);

// `gemm.b` has any strides, and is packed block by block where that is faster.
void multiply(const Gemm& gemm, int threads);

// Computes `count` matmuls that differ from `first` only in their pointers. `locate(index, gemm)`
// sets those in a copy of `first`, and may be called on any thread.
void multiply_batch(const Gemm& first, int64_t count,
                    const std::function<void(int64_t, Gemm&)>& locate, int threads);

}  // namespace ortcore::cpu

// Whole float32 matrix products: blocked for the caches, and shared among threads.
#pragma once

#include <functional>
#include <span>

#include "kernels/gemm.h"

namespace ortcore::cpu {

// How many floats `pack_matrix` writes. The layout depends on `gemm_kernels().panel_width` alone,
// and matrices of whole panels can be put side by side by concatenating their packed forms.
int64_t packed_size(int64_t depth, int64_t columns);

void pack_matrix(Matrix b, int64_t depth, int64_t columns, float* packed, int threads);

// Writes half as many, for a `Product` that is `narrow`. The low 16 bits of each element are lost.
void pack_narrow_matrix(Matrix b, int64_t depth, int64_t columns, float* packed, int threads);

// `product.b.data` comes from one of those, and its strides are ignored.
void multiply_packed(const Product& product, int threads);

// The same for several products with one `a`, as if their matrices stood side by side.
void multiply_packed(std::span<const Product> products, int threads);

// `product.b` has any strides, and is packed piece by piece where that pays.
void multiply(const Product& product, int threads);

// Computes `count` products that differ from `first` only in their pointers, which
// `locate(index, product)` sets in a copy of it. That may be called on any thread.
void multiply_batch(const Product& first, int64_t count,
                    const std::function<void(int64_t, Product&)>& locate, int threads);

}  // namespace ortcore::cpu

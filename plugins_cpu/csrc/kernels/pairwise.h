// Squared distances and dot products between rows and points, on the calling thread.
#pragma once

#include <cstdint>

#include "simd/isa.h"

namespace ortcore::cpu {

// y[r][p] compares x[r] with point p. `x` is row-major. Each point is a column of `points`, whose
// rows are `stride` apart, as are those of `y`.
template <typename T>
struct Pairs {
  const T* x;
  const T* points;
  T* y;
  int64_t rows, features, count, stride;
};

// Distances are sums of squared differences. Expanding the square would make them a matmul, whose
// terms cancel for points that are close.
struct PairwiseKernels {
  void (*float_distances)(const Pairs<float>& pairs);
  void (*double_distances)(const Pairs<double>& pairs);
  void (*double_products)(const Pairs<double>& pairs);
};

ORTCORE_KERNEL_FAMILY(PairwiseKernels, pairwise_kernels)

}  // namespace ortcore::cpu

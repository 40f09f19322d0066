#include "steps/matmul/residual.h"

#include "engine/elementwise.h"
#include "engine/walk.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {

void add_and_activate(const Slot& a, const Slot& b, Unary activation, Slot& y, int threads) {
  const float *left = a.data<float>(), *right = b.data<float>();
  float* sums = y.data<float>();
  const Walk<2> walk(y.shape,
                     {broadcast_strides(a.shape, y.rank()), broadcast_strides(b.shape, y.rank())});
  const ElementwiseKernels& kernels = elementwise_kernels();
  parallel_for(threads, y.size, kCheapGrain, [&](int64_t begin, int64_t end) {
    walk.rows(begin, end, [&](int64_t at, int64_t length, const auto& offsets) {
      const float *p = left + offsets[0], *q = right + offsets[1];
      if (walk.steps()[0] == 0) {
        kernels.scalar_vector(BinaryKind::Add, *p, q, sums + at, length);
      } else if (walk.steps()[1] == 0) {
        kernels.vector_scalar(BinaryKind::Add, p, *q, sums + at, length);
      } else {
        kernels.vector_vector(BinaryKind::Add, p, q, sums + at, length);
      }
      kernels.unary(activation, sums + at, sums + at, length);
    });
  });
}

}  // namespace ortcore::cpu

// Softmax and LogSoftmax along any axis.
#include <algorithm>
#include <cmath>

#include "engine/elementwise.h"
#include "engine/step.h"
#include "kernels/normalization.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

void softmax_columns(const float* x, float* y, int64_t count, int64_t columns, int64_t stride,
                     bool logarithm) {
  if (stride == 1) return normalization_kernels().softmax_row(x, y, count, logarithm);
  normalization_kernels().softmax_columns(x, y, count, columns, stride, logarithm);
}

void softmax_columns(const double* x, double* y, int64_t count, int64_t columns, int64_t stride,
                     bool logarithm) {
  const int64_t end = count * stride;
  for (int64_t j = 0; j < columns; ++j) {
    // One weight of 1 is left out of the sum, to keep the digits of a logarithm near zero.
    double peak = x[j], peaks = 0, rest = 0;
    for (int64_t i = j; i < end; i += stride) peak = std::max(peak, x[i]);
    for (int64_t i = j; i < end; i += stride)
      (x[i] - peak == 0 ? peaks : rest) += std::exp(x[i] - peak);
    rest += peaks - 1;
    for (int64_t i = j; i < end; i += stride) {
      y[i] = logarithm ? x[i] - peak - std::log1p(rest) : std::exp(x[i] - peak) / (1 + rest);
    }
  }
}

template <bool kLogarithm>
class Softmax : public Step {
 public:
  explicit Softmax(const Attributes& attributes) : axis_(attributes.integer("axis")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const size_t axis = checked_axis(axis_, x.rank());
    Slot& y = call.output_over({&x}, 0, x.type, x.shape);
    if (y.size == 0) return;

    // A task is a strip of adjacent columns, running down the axis.
    constexpr int64_t kWidth = 64;
    const int64_t count = x.shape[axis], inner = product(x.shape.from(axis + 1));
    const int64_t strips = (inner + kWidth - 1) / kWidth, tasks = x.size / (count * inner) * strips;
    const int64_t grain = kCostlyGrain / (count * std::min(inner, kWidth)) + 1;
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      const T* from = x.data<T>();
      T* to = y.data<T>();
      parallel_for(call.threads(), tasks, grain, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          const int64_t left = task % strips * kWidth, at = task / strips * count * inner + left;
          softmax_columns(from + at, to + at, count, std::min(kWidth, inner - left), inner,
                          kLogarithm);
        }
      });
    });
  }

 private:
  int64_t axis_;
};

const Registration kSoftmax("Softmax", make<Softmax<false>>);
const Registration kLogSoftmax("LogSoftmax", make<Softmax<true>>);

}  // namespace
}  // namespace ortcore::cpu

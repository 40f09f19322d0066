// LayerNormalization and RMSNormalization.
#include <algorithm>
#include <cmath>

#include "engine/elementwise.h"
#include "engine/step.h"
#include "engine/strided.h"
#include "kernels/normalization.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

Moments normalize_row(const float* x, const float* scale, const float* bias, float* y,
                      int64_t count, double epsilon, bool centered) {
  return normalization_kernels().normalize_row(x, scale, bias, y, count,
                                               static_cast<float>(epsilon), centered);
}

Moments normalize_row(const double* x, const double* scale, const double* bias, double* y,
                      int64_t count, double epsilon, bool centered) {
  double mean = 0, squares = 0;
  if (centered) {
    for (int64_t i = 0; i < count; ++i) mean += x[i];
    mean /= count;
  }
  for (int64_t i = 0; i < count; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const double factor = 1 / std::sqrt(squares / count + epsilon);
  for (int64_t i = 0; i < count; ++i)
    y[i] = (x[i] - mean) * factor * scale[i] + (bias ? bias[i] : 0);
  return {static_cast<float>(mean), static_cast<float>(factor)};
}

// A scale or a bias, with an element for each of a row's.
template <typename T>
struct Coefficients {
  const T* data = nullptr;
  int64_t row_stride = 0;

  Coefficients(Call& call, const Slot* given, const Slot& x, size_t axis) {
    if (!given) return;
    if (!(broadcast_shapes(given->shape, x.shape) == x.shape)) {
      refuse("a scale or bias of shape ", given->shape, " cannot be broadcast to ", x.shape);
    }
    data = given->data<T>();
    const size_t inner_rank = std::min(given->rank(), x.rank() - axis);
    const bool shared = product(given->shape.first(given->rank() - inner_rank)) == 1;
    const Dimensions shape = x.shape.from(shared ? axis : 0);
    row_stride = shared ? 0 : product(x.shape.from(axis));
    if (given->size == product(shape) || x.size == 0) return;
    Slot& expanded = call.temporary(x.type, shape);
    gather_strided(expanded.bytes, given->bytes, sizeof(T), shape,
                   broadcast_strides(given->shape, x.rank()).from(shared ? axis : 0),
                   call.threads());
    data = expanded.data<T>();
  }

  const T* row(int64_t index) const { return data + index * row_stride; }
};

// Inputs: X, the scale, and an optional bias. Outputs: Y, and optionally the two moments.
template <bool kCentered>
class Normalization : public Step {
 public:
  explicit Normalization(const Attributes& attributes)
      : axis_(attributes.integer("axis")), epsilon_(attributes.real("epsilon")) {}

  void run(Call& call) const override {
    dispatch(kFloats, call.input(0).type, [&]<typename T>(T) { run_as<T>(call); });
  }

 private:
  template <typename T>
  void run_as(Call& call) const {
    const Slot& x = call.input(0);
    const size_t axis = checked_axis(axis_, x.rank());
    const Coefficients<T> scale(call, &call.input(1), x, axis),
        bias(call, call.optional_input(2), x, axis);
    float *means = moment_output(call, 1, x, axis), *factors = moment_output(call, 2, x, axis);
    const T* from = x.data<T>();
    T* to = call.output_over({&x}, 0, x.type, x.shape).template data<T>();
    if (x.size == 0 && !means && !factors) return;

    const int64_t rows = product(x.shape.first(axis)), count = product(x.shape.from(axis));
    parallel_for(
        call.threads(), rows, kCostlyGrain / (count + 32) + 1, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const Moments moments = normalize_row(from + row * count, scale.row(row), bias.row(row),
                                                  to + row * count, count, epsilon_, kCentered);
            if (means) means[row] = moments.mean;
            if (factors) factors[row] = moments.inverse_deviation;
          }
        });
  }

  static float* moment_output(Call& call, size_t index, const Slot& x, size_t axis) {
    if (!call.has_output(index)) return nullptr;
    Shape shape(x.shape.first(axis));
    shape.resize(x.rank(), 1);
    return call.output(index, ElementType::Float32, shape).data<float>();
  }

  int64_t axis_;
  double epsilon_;
};

const Registration kLayer("LayerNormalization", make<Normalization<true>>);
const Registration kRms("RMSNormalization", make<Normalization<false>>);

}  // namespace
}  // namespace ortcore::cpu

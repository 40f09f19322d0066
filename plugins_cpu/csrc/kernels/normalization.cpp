#include "kernels/normalization.h"

#include "simd/functions.h"
#include "simd/loops.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// The maximum's weight of 1 is summed separately, or it would swamp a logarithm near zero.
ORTCORE_INLINE Floats is_peak(Floats shifted) { return shifted == 0 ? splat(1) : Floats{}; }

[[gnu::flatten]] void softmax_row(const float* x, float* y, int64_t count, bool logarithm) {
  const float peak = max_over(x, count);
  const auto weight = [=](auto x) { return exp(each([=](Floats v) { return v - peak; }, x)); };
  if (logarithm) {
    const double peaks = sum_over(x, count, [=](Floats v) { return is_peak(v - peak); });
    const double rest = sum_over(x, count, [=](Floats v) { return weight(v) - is_peak(v - peak); });
    const Floats log_total = log1p(splat(static_cast<float>(rest + (peaks - 1))));
    transform(y, count, [=](Floats v) { return (v - peak) - log_total; }, x);
  } else {
    transform_in_bundles(y, count, weight, x);
    const auto share = static_cast<float>(1 / sum_over(y, count, [](Floats v) { return v; }));
    transform(y, count, [=](Floats v) { return v * share; }, y);
  }
}

ORTCORE_INLINE void softmax_lanes(const float* x, float* y, int64_t count, int64_t lanes,
                                  int64_t stride, bool logarithm) {
  const auto read = [=](const float* from, int64_t i) {
    return lanes == kLanes ? load(from + i * stride) : load_first(from + i * stride, lanes);
  };
  const auto write = [=](int64_t i, Floats v) {
    lanes == kLanes ? store(y + i * stride, v) : store_first(y + i * stride, v, lanes);
  };
  Floats peak = splat(-kInfinity);
  for (int64_t i = 0; i < count; ++i) peak = at_least(peak, read(x, i));

  // Kahan summation, because a column can be long.
  Floats peaks = {}, total = {}, excess = {};
  for (int64_t i = 0; i < count; ++i) {
    const Floats shifted = read(x, i) - peak, weight = exp(shifted);
    peaks += is_peak(shifted);
    if (!logarithm) write(i, weight);
    const Floats term = (weight - is_peak(shifted)) - excess, sum = total + term;
    excess = (sum - total) - term;
    total = sum;
  }
  const Floats factor = logarithm ? log1p(total + (peaks - 1)) : 1 / (total + peaks);
  for (int64_t i = 0; i < count; ++i) {
    write(i, logarithm ? (read(x, i) - peak) - factor : read(y, i) * factor);
  }
}

void softmax_columns(const float* x, float* y, int64_t count, int64_t columns, int64_t stride,
                     bool logarithm) {
  int64_t j = 0;
  for (; j + kLanes <= columns; j += kLanes) {
    softmax_lanes(x + j, y + j, count, kLanes, stride, logarithm);
  }
  if (j < columns) softmax_lanes(x + j, y + j, count, columns - j, stride, logarithm);
}

Moments normalize_row(const float* x, const float* scale, const float* bias, float* y,
                      int64_t count, float epsilon, bool centered) {
  const double share = 1.0 / static_cast<double>(count);
  const auto mean_of = [=](auto term) {
    return static_cast<float>(sum_over(x, count, term) * share);
  };
  // The mean is kept in two parts, so that a large offset costs the deviations no precision.
  const float mean = centered ? mean_of([](Floats v) { return v; }) : 0;
  const float rest = centered ? mean_of([=](Floats v) { return v - mean; }) : 0;
  const auto deviation = [=](Floats v) { return (v - mean) - rest; };
  const float variance = mean_of([=](Floats v) { return deviation(v) * deviation(v); });
  const float factor = 1 / __builtin_sqrtf(variance + epsilon);

  if (bias) {
    const auto affine = [=](Floats v, Floats s, Floats b) {
      return multiply_add(deviation(v) * factor, s, b);
    };
    transform(y, count, affine, x, scale, bias);
  } else {
    transform(y, count, [=](Floats v, Floats s) { return deviation(v) * factor * s; }, x, scale);
  }
  return {rest == rest ? mean + rest : mean, factor};
}

}  // namespace

constinit const NormalizationKernels normalization_kernels = {softmax_row, softmax_columns,
                                                              normalize_row};

}  // namespace ortcore::cpu::ORTCORE_ISA

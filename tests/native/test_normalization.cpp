#include "harness.h"
#include "kernels/normalization.h"

namespace ortcore::cpu::testing {
namespace {

void check_softmax(const float* x, const float* y, int64_t count, int64_t stride, bool logarithm) {
  double peak = -kInf, total = 0;
  for (int64_t i = 0; i < count; ++i) peak = std::fmax(peak, x[i * stride]);
  for (int64_t i = 0; i < count; ++i) total += std::exp(x[i * stride] - peak);
  for (int64_t i = 0; i < count; ++i) {
    const double exponent = x[i * stride] - peak - std::log(total);
    // Rounding x - peak alone costs the exponential this much.
    const double tolerance = 3e-7 * (1 - exponent);
    if (logarithm) check_near(y[i * stride], exponent, tolerance);
    if (!logarithm) check_near(y[i * stride], std::exp(exponent), tolerance * std::exp(exponent));
  }
}

TEST(kernels, softmax_is_right_along_rows_and_down_columns) {
  for (int64_t count : {0, 1, 3, 8, 17, 67, 2500}) {
    for (int64_t columns : {1, 5, 16, 19}) {
      for (float special : {1000.f, kNan, kInf, -kInf}) {
        for (bool logarithm : {false, true}) {
          describe({count, columns, logarithm});
          std::vector<float> x = random_floats(count * columns);
          for (float& value : x) value = 1000 + 20 * value;
          if (count > 0) x.back() = special;
          std::vector<float> y = x;
          if (columns == 1) {
            normalization_kernels().softmax_row(y.data(), y.data(), count, logarithm);
          } else {
            normalization_kernels().softmax_columns(y.data(), y.data(), count, columns, columns,
                                                    logarithm);
          }
          for (int64_t j = 0; j < columns && count > 0; ++j) {
            check_softmax(&x[j], &y[j], count, columns, logarithm);
          }
        }
      }
    }
  }
}

TEST(kernels, normalisation_is_accurate_whatever_the_offset) {
  for (int64_t count : {1, 2, 7, 16, 33, 100, 5001}) {
    for (float offset : {0.f, 1e5f, kNan, kInf}) {
      for (bool centered : {false, true}) {
        describe({count, centered});
        std::vector<float> x = random_floats(count), y(count);
        const auto scale = random_floats(count), bias = random_floats(count);
        double mean = 0, variance = 0;
        for (float& value : x) mean += (value += offset);
        mean = centered ? mean / count : 0;
        for (float value : x) variance += (value - mean) * (value - mean) / count;
        const double factor = 1 / std::sqrt(variance + 1e-5f);

        const Moments moments = normalization_kernels().normalize_row(
            x.data(), scale.data(), centered ? bias.data() : nullptr, y.data(), count, 1e-5f,
            centered);
        check_near(moments.mean, mean, 1e-7 * (1 + std::abs(mean)));
        check_near(moments.inverse_deviation, factor, 1e-6 * factor);
        for (int64_t i = 0; i < count; ++i) {
          check_near(y[i], (x[i] - mean) * factor * scale[i] + (centered ? bias[i] : 0), 2e-6);
        }
      }
    }
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

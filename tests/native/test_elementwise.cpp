#include <algorithm>
#include <numeric>

#include "harness.h"
#include "kernels/elementwise.h"

namespace ortcore::cpu::testing {
namespace {

constexpr float kAlpha = 0.25f, kBeta = 0.75f;

double larger(double a, double b) { return std::isnan(a) || a > b ? a : b; }
double smaller(double a, double b) { return std::isnan(a) || a < b ? a : b; }
double clip(double x, double low, double high) { return smaller(larger(x, low), high); }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct UnaryCase {
  UnaryKind kind;
  double (*exact)(double);
  double absolute_error = 3e-45;  // Besides the relative one: two subnormal steps.
};

const UnaryCase kUnaryCases[] = {
    {UnaryKind::Identity, [](double x) { return x; }},
    {UnaryKind::Abs, [](double x) { return std::abs(x); }},
    {UnaryKind::Neg, [](double x) { return -x; }},
    {UnaryKind::Square, [](double x) { return x * x; }},
    {UnaryKind::Sqrt, [](double x) { return std::sqrt(x); }},
    {UnaryKind::Reciprocal, [](double x) { return 1 / x; }},
    {UnaryKind::Exp, [](double x) { return std::exp(x); }},
    {UnaryKind::Log, [](double x) { return std::log(x); }},
    {UnaryKind::Erf, [](double x) { return std::erf(x); }},
    {UnaryKind::Tanh, [](double x) { return std::tanh(x); }},
    {UnaryKind::Sigmoid, sigmoid},
    {UnaryKind::Softplus, [](double x) { return x > 50 ? x : std::log1p(std::exp(x)); }},
    {UnaryKind::Relu, [](double x) { return larger(x, 0); }},
    {UnaryKind::LeakyRelu, [](double x) { return x < 0 ? kAlpha * x : x; }},
    {UnaryKind::Clip, [](double x) { return clip(x, kAlpha, kBeta); }},
    {UnaryKind::HardSigmoid, [](double x) { return clip(kAlpha * x + kBeta, 0, 1); }},
    {UnaryKind::HardSwish, [](double x) { return x * clip(x / 6 + 0.5, 0, 1); }, 2e-7},
    {UnaryKind::Swish, [](double x) { return x * sigmoid(kAlpha * x); }, 6e-8},
    {UnaryKind::Gelu, [](double x) { return x * (std::erfc(-x / std::sqrt(2)) / 2); }, 6e-8},
    {UnaryKind::GeluTanh,
     [](double x) { return x * sigmoid(std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x)); }, 6e-8},
};

std::vector<float> edge_values() {
  return {kNan, kInf, -kInf, 0.f, -0.f, 1, -1, 88.72f, 88.73f, -103.9f, 3.4e38f, -3.4e38f, 1e-45f};
}

TEST(kernels, unary_functions_are_accurate_over_the_whole_range) {
  std::vector<float> x = edge_values();
  for (float reach : {1.f, 8.f, 110.f}) {
    for (float value : random_floats(3000)) x.push_back(value * reach);
  }
  for (float value : random_floats(2000)) x.push_back(std::ldexp(value, int(x.size() % 277) - 149));
  std::vector<float> y(x.size());
  for (const auto& [kind, exact, absolute_error] : kUnaryCases) {
    elementwise_kernels().unary({kind, kAlpha, kBeta}, x.data(), y.data(), x.size());
    for (size_t i = 0; i < x.size(); ++i) {
      describe({int(kind), int64_t(i)});
      check_near(y[i], exact(x[i]), 4e-7 * std::abs(exact(x[i])) + absolute_error);
    }
  }
}

// On AVX-512 it comes from a table, with intervals of 0.2 up to 6.1.
TEST(kernels, gelu_is_accurate_at_the_ends_of_every_interval_and_keeps_the_sign_of_zero) {
  std::vector<float> x = {0.f, -0.f};
  for (int tenths = -65; tenths <= 65; ++tenths) {
    const float at = tenths / 10.f;
    x.insert(x.end(), {std::nextafter(at, -kInf), at, std::nextafter(at, kInf)});
  }
  std::vector<float> y(x.size());
  elementwise_kernels().unary({UnaryKind::Gelu}, x.data(), y.data(), x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    describe({int64_t(i)});
    const double exact = x[i] * (std::erfc(-x[i] / std::sqrt(2)) / 2);
    check_near(y[i], exact, 4e-7 * std::abs(exact) + 6e-8);
    CHECK(std::signbit(y[i]) == std::signbit(x[i]));
  }
}

double combine(BinaryKind kind, double a, double b) {
  const double results[] = {
      a + b, a - b, a * b, a / b, smaller(a, b), larger(a, b), a < 0 ? a * b : a};
  return results[int(kind)];
}

TEST(kernels, binary_operations_are_exact_and_write_nothing_past_the_end) {
  const ElementwiseKernels& kernels = elementwise_kernels();
  const std::vector<float> edges = edge_values();
  for (int number = 0; number <= int(BinaryKind::PRelu); ++number) {
    const auto kind = BinaryKind(number);
    for (int count = 0; count < 40; ++count) {
      describe({number, count});
      std::vector<float> a = random_floats(count), b = random_floats(count), y(count + 1, 7);
      const float scalar = edges[count % edges.size()];
      for (int i = 0; i < count; i += 2) a[i] = edges[i % edges.size()], b[i] = scalar;
      kernels.vector_vector(kind, a.data(), b.data(), y.data(), count);
      for (int i = 0; i < count; ++i) check_near(y[i], combine(kind, a[i], b[i]), 0);
      kernels.vector_scalar(kind, a.data(), scalar, y.data(), count);
      for (int i = 0; i < count; ++i) check_near(y[i], combine(kind, a[i], scalar), 0);
      kernels.scalar_vector(kind, scalar, a.data(), y.data(), count);
      for (int i = 0; i < count; ++i) check_near(y[i], combine(kind, scalar, a[i]), 0);
      CHECK(y[count] == 7);
    }
  }
}

TEST(kernels, reductions_see_every_element) {
  const ElementwiseKernels& kernels = elementwise_kernels();
  for (int count = 0; count < 90; ++count) {
    for (int place = 0; place <= count; ++place) {
      for (float special : {kNan, -kInf, 5.f}) {
        describe({count, place});
        std::vector<float> x = random_floats(count);
        if (place < count) x[place] = special;
        check_near(kernels.sum(x.data(), count), std::accumulate(x.begin(), x.end(), 0.0), 1e-5);
        check_near(kernels.max(x.data(), count), std::accumulate(x.begin(), x.end(), -kInf, larger),
                   0);
        check_near(kernels.min(x.data(), count), std::accumulate(x.begin(), x.end(), kInf, smaller),
                   0);
      }
    }
  }
}

TEST(kernels, a_long_sum_does_not_drift) {
  const std::vector<float> x(1'000'003, 0.1f);
  check_near(elementwise_kernels().sum(x.data(), x.size()), double{0.1f} * x.size(), 0.05);
}

}  // namespace
}  // namespace ortcore::cpu::testing

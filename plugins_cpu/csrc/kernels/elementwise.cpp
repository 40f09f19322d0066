#include "kernels/elementwise.h"

#include "simd/functions.h"
#include "simd/loops.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

[[gnu::flatten]] void unary(Unary unary, const float* x, float* y, int64_t count) {
  const auto apply = [=](auto function) { transform(y, count, function, x); };
  const auto apply_long = [=](auto function) { transform_in_bundles(y, count, function, x); };
  const float alpha = unary.alpha, beta = unary.beta;
  switch (unary.kind) {
    case UnaryKind::Identity:
      return apply([](Floats v) { return v; });
    case UnaryKind::Abs:
      return apply([](Floats v) { return absolute(v); });
    case UnaryKind::Neg:
      return apply([](Floats v) { return -v; });
    case UnaryKind::Square:
      return apply([](Floats v) { return v * v; });
    case UnaryKind::Sqrt:
      return apply([](Floats v) { return square_root(v); });
    case UnaryKind::Reciprocal:
      return apply([](Floats v) { return 1 / v; });
    case UnaryKind::Exp:
      return apply_long([](auto v) { return exp(v); });
    case UnaryKind::Log:
      return apply([](Floats v) { return log(v); });
    case UnaryKind::Erf:
      return apply([](Floats v) { return erf(v); });
    case UnaryKind::Tanh:
      return apply([](Floats v) { return tanh(v); });
    case UnaryKind::Sigmoid:
      return apply_long([](auto v) { return sigmoid(v); });
    case UnaryKind::Softplus:
      return apply([](Floats v) { return softplus(v); });
    case UnaryKind::Relu:
      return apply([](Floats v) { return at_least(v, Floats{}); });
    case UnaryKind::LeakyRelu:
      return apply([=](Floats v) { return v < 0 ? alpha * v : v; });
    case UnaryKind::Clip:
      return apply([=](Floats v) { return minimum(maximum(v, splat(alpha)), splat(beta)); });
    case UnaryKind::HardSigmoid:
      return apply([=](Floats v) { return clamp(alpha * v + beta, 0, 1); });
    case UnaryKind::HardSwish:
      return apply([](Floats v) { return v * clamp(v * (1.f / 6) + 0.5f, 0, 1); });
    case UnaryKind::Swish:
      return apply_long([=](auto v) { return swish(v, alpha); });
    case UnaryKind::Gelu:
      return apply_long([](auto v) { return gelu(v); });
    case UnaryKind::GeluTanh:
      return apply_long([](auto v) { return gelu_tanh(v); });
  }
}

template <typename Apply>
void with_operation(BinaryKind kind, Apply apply) {
  switch (kind) {
    case BinaryKind::Add:
      return apply([](Floats a, Floats b) { return a + b; });
    case BinaryKind::Sub:
      return apply([](Floats a, Floats b) { return a - b; });
    case BinaryKind::Mul:
      return apply([](Floats a, Floats b) { return a * b; });
    case BinaryKind::Div:
      return apply([](Floats a, Floats b) { return a / b; });
    case BinaryKind::Min:
      return apply([](Floats a, Floats b) { return minimum(a, b); });
    case BinaryKind::Max:
      return apply([](Floats a, Floats b) { return maximum(a, b); });
    case BinaryKind::PRelu:
      return apply([](Floats a, Floats b) { return a < 0 ? a * b : a; });
  }
}

void vector_vector(BinaryKind kind, const float* a, const float* b, float* y, int64_t count) {
  with_operation(kind, [=](auto operation) { transform(y, count, operation, a, b); });
}

void vector_scalar(BinaryKind kind, const float* a, float b, float* y, int64_t count) {
  with_operation(kind, [=](auto operation) {
    transform(y, count, [=](Floats v) { return operation(v, splat(b)); }, a);
  });
}

void scalar_vector(BinaryKind kind, float a, const float* b, float* y, int64_t count) {
  with_operation(kind, [=](auto operation) {
    transform(y, count, [=](Floats v) { return operation(splat(a), v); }, b);
  });
}

float sum(const float* x, int64_t count) {
  return static_cast<float>(sum_over(x, count, [](Floats v) { return v; }));
}

float max(const float* x, int64_t count) { return max_over(x, count); }

float min(const float* x, int64_t count) {
  return -max_of_lanes(fold(
      x, count, -kInfinity, [](Floats v) { return -v; },
      [](Floats a, Floats b) { return maximum(a, b); }));
}

}  // namespace

constinit const ElementwiseKernels elementwise_kernels = {
    unary, vector_vector, vector_scalar, scalar_vector, sum, max, min};

}  // namespace ortcore::cpu::ORTCORE_ISA

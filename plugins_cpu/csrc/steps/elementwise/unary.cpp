// Unary elementwise functions. Float32 uses a vector kernel where there is one.
#include <algorithm>
#include <cmath>

#include "engine/arithmetic.h"
#include "engine/elementwise.h"
#include "kernels/elementwise.h"
#include "kernels/functions.h"

namespace ortcore::cpu {
namespace {

// A function's extra parameters. The kernel table maps each operator's attributes to these.
struct Parameters {
  double alpha, beta;
};

// `kKind` is a UnaryKind or a FunctionKind.
template <auto kKind>
void vector_row(const Row& row) {
  const auto& parameters = *static_cast<const Parameters*>(row.settings);
  const float alpha = parameters.alpha, beta = parameters.beta, *x = row.operand<float>(0);
  if constexpr (std::is_same_v<decltype(kKind), UnaryKind>) {
    elementwise_kernels().unary({kKind, alpha, beta}, x, row.result<float>(), row.length);
  } else {
    function_kernels().apply(kKind, alpha, beta, x, row.result<float>(), row.length);
  }
}

template <auto kFunction>
struct Bound {
  template <typename T>
  T operator()(T x) const {
    using Real = std::conditional_t<std::is_integral_v<T>, double, T>;
    if constexpr (std::is_invocable_v<decltype(kFunction), T>) {
      return convert<T>(kFunction(x));
    } else {
      return convert<T>(kFunction(Real(x), Real(parameters.alpha), Real(parameters.beta)));
    }
  }

  Parameters parameters;
};

struct NoVectorKernel {};

// `kFunction` takes (x), or (x, alpha, beta).
template <auto kTypes, auto kKind, auto kFunction>
class Function final : public Step {
 public:
  explicit Function(const Attributes& attributes)
      : bound_{{attributes.real("alpha", 1), attributes.real("beta", 0)}} {}

  void run(Call& call) const override {
    Elementwise operation{nullptr, call.input_as_is(0).type, &bound_, kCostlyGrain};
    dispatch(kTypes, operation.result, [&]<typename T>(T) {
      if constexpr (std::is_same_v<T, float> && std::is_enum_v<decltype(kKind)>) {
        operation = {vector_row<kKind>, ElementType::Float32, &bound_.parameters};
      } else {
        operation.kernel = unary_row<Bound<kFunction>, T, T>;
      }
    });
    run_elementwise(call, 1, operation);
  }

 private:
  Bound<kFunction> bound_;
};

template <auto kKind, auto kFunction, auto kTypes = kFloats>
constexpr Registration::Factory kVector = make<Function<kTypes, kKind, kFunction>>;
template <auto kFunction, auto kTypes = kFloats>
constexpr Registration::Factory kScalar = kVector<NoVectorKernel{}, kFunction, kTypes>;

template <typename T>
T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

template <typename T>
T softplus(T x) {
  return (x > 0 ? x : 0) + std::log1p(std::exp(-std::abs(x)));
}

template <typename T>
T unit_clamp(T x) {
  return Smaller()(Larger()(x, T(0)), T(1));
}

template <typename T>
T negated(T x) {
  if constexpr (std::is_integral_v<T>) return Minus()(T(0), x);
  return -x;
}

template <typename T>
T magnitude(T x) {
  if constexpr (std::is_integral_v<T>) {
    return x < T(0) ? negated(x) : x;
  } else {
    return std::abs(x);
  }
}

template <typename T>
T sign(T x) {
  return x != x ? x : T((T(0) < x) - (x < T(0)));
}

template <typename T>
T exponential_linear(T x, T alpha) {
  return x < 0 ? alpha * std::expm1(x) : x;
}

using Kind = UnaryKind;

// clang-format off
const Registration kFunctions[] = {
    {"Abs", kVector<Kind::Abs, [](auto x) { return magnitude(x); }, kNumbers>},
    {"Neg", kVector<Kind::Neg, [](auto x) { return negated(x); }, kFloats + kSigned>},
    {"Sign", kScalar<[](auto x) { return sign(x); }, kNumbers>},
    {"Relu", kVector<Kind::Relu, [](auto x) { return x < 0 ? 0 : x; }, kFloats + kSigned>},
    {"Sqrt", kVector<Kind::Sqrt, [](auto x) { return std::sqrt(x); }>},
    {"Reciprocal", kVector<Kind::Reciprocal, [](auto x) { return 1 / x; }>},
    {"Exp", kVector<Kind::Exp, [](auto x) { return std::exp(x); }>},
    {"Log", kVector<Kind::Log, [](auto x) { return std::log(x); }>},
    {"Erf", kVector<Kind::Erf, [](auto x) { return std::erf(x); }>},
    {"Tanh", kVector<Kind::Tanh, [](auto x) { return std::tanh(x); }>},
    {"Sigmoid", kVector<Kind::Sigmoid, [](auto x) { return sigmoid(x); }>},
    {"Softplus", kVector<Kind::Softplus, [](auto x) { return softplus(x); }>},
    {"HardSwish", kVector<Kind::HardSwish, [](auto x) { return x * unit_clamp(x / 6 + 0.5f); }>},
    {"HardSigmoid", kVector<Kind::HardSigmoid, [](auto x, auto alpha, auto beta) {
       return unit_clamp(alpha * x + beta); }>},
    {"LeakyRelu", kVector<Kind::LeakyRelu, [](auto x, auto alpha, auto) {
       return x < 0 ? alpha * x : x; }>},
    {"Swish", kVector<Kind::Swish, [](auto x, auto alpha, auto) {
       return x * sigmoid(alpha * x); }>},
    {"GeluErf", kVector<Kind::Gelu, [](auto x) { return x * std::erfc(-x * M_SQRT1_2) / 2; }>},
    {"GeluTanh", kVector<Kind::GeluTanh, [](auto x) {
       return x * sigmoid(M_2_SQRTPI * M_SQRT2 * (x + 0.044715 * x * x * x)); }>},
    {"Ceil", kVector<FunctionKind::Ceil, [](auto x) { return std::ceil(x); }>},
    {"Floor", kVector<FunctionKind::Floor, [](auto x) { return std::floor(x); }>},
    {"Round", kVector<FunctionKind::Round, [](auto x) { return std::rint(x); }>},
    {"Expm1", kScalar<[](auto x) { return std::expm1(x); }>},
    {"Log1p", kScalar<[](auto x) { return std::log1p(x); }>},
    {"Sin", kVector<FunctionKind::Sin, [](auto x) { return std::sin(x); }>},
    {"Cos", kVector<FunctionKind::Cos, [](auto x) { return std::cos(x); }>},
    {"Tan", kScalar<[](auto x) { return std::tan(x); }>},
    {"Asin", kScalar<[](auto x) { return std::asin(x); }>},
    {"Acos", kScalar<[](auto x) { return std::acos(x); }>},
    {"Atan", kScalar<[](auto x) { return std::atan(x); }>},
    {"Sinh", kScalar<[](auto x) { return std::sinh(x); }>},
    {"Cosh", kScalar<[](auto x) { return std::cosh(x); }>},
    {"Asinh", kScalar<[](auto x) { return std::asinh(x); }>},
    {"Acosh", kScalar<[](auto x) { return std::acosh(x); }>},
    {"Atanh", kScalar<[](auto x) { return std::atanh(x); }>},
    {"Softsign", kScalar<[](auto x) { return x / (1 + std::abs(x)); }>},
    {"Elu", kVector<FunctionKind::Elu, [](auto x, auto alpha, auto) {
       return exponential_linear(x, alpha); }>},
    {"Selu", kVector<FunctionKind::Selu, [](auto x, auto alpha, auto gamma) {
       return gamma * exponential_linear(x, alpha); }>},
    {"Celu", kVector<FunctionKind::Celu, [](auto x, auto alpha, auto) {
       return x < 0 ? alpha * std::expm1(x / alpha) : x; }>},
    {"ThresholdedRelu", kScalar<[](auto x, auto alpha, auto) { return alpha < x ? x : 0; }>},
    {"Shrink", kScalar<[](auto x, auto limit, auto bias) {
       return x < -limit ? x + bias : limit < x ? x - bias : 0; }, kNumbers>},
};
// clang-format on

template <typename T>
struct Clipped {
  T operator()(T x) const { return Smaller()(Larger()(x, low), high); }

  T low, high;
};

void clip(Call& call) {
  const ElementType type = call.input_as_is(0).type;
  dispatch(kNumbers, type, [&]<typename T>(T) {
    using Limits = std::numeric_limits<T>;
    const T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
    const T lowest = Limits::has_infinity ? -Limits::infinity() : Limits::min();
    const Clipped<T> clipped{call.has_input(1) ? call.input(1).scalar<T>() : lowest,
                             call.has_input(2) ? call.input(2).scalar<T>() : highest};
    if constexpr (std::is_same_v<T, float>) {
      const Parameters bounds{clipped.low, clipped.high};
      run_elementwise(call, 1, {vector_row<UnaryKind::Clip>, type, &bounds});
    } else {
      run_elementwise(call, 1, {unary_row<Clipped<T>, T, T>, type, &clipped});
    }
  });
}

const Registration kClip("Clip", clip);

}  // namespace
}  // namespace ortcore::cpu

// Pow and Mod.
#include <cmath>

#include "engine/arithmetic.h"
#include "engine/elementwise.h"
#include "kernels/elementwise.h"

namespace ortcore::cpu {
namespace {

struct Power {
  template <typename T, typename Exponent>
  T operator()(T base, Exponent exponent) const {
    if constexpr (std::is_integral_v<Exponent>) {
      // A negative power is a fraction, which truncates to zero unless the base is 1 or -1.
      if (exponent < 0 && base == 0) refuse("the integer zero is raised to a negative power");
      if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 ? base : 1) : 0;
      T result = 1;
      for (; exponent; exponent /= 2, base = Times()(base, base)) {
        if (exponent % 2) result = Times()(result, base);
      }
      return result;
    } else {
      return convert<T>(std::pow(base, exponent));
    }
  }
};

struct Cube {
  float operator()(float x) const { return x * x * x; }
};

// Norms use the square, and the tanh form of GELU uses the cube.
template <typename Exponent>
void float32_power_row(const Row& row) {
  const Exponent exponent = *row.operand<Exponent>(1);
  if (row.advances[1] || (exponent != 2 && exponent != 3)) {
    return costly_binary_row<Power, float, Exponent, float>(row);
  }
  if (exponent == 3) return unary_row<Cube, float, float>(row);
  elementwise_kernels().unary({UnaryKind::Square}, row.operand<float>(0), row.result<float>(),
                              row.length);
}

// The exponent is float64; or float32 for a base of that type; or int64 for an integer base.
void power(Call& call) {
  const Slot& exponent = call.input_as_is(1);
  Elementwise operation{.result = call.input_as_is(0).type, .grain = kCostlyGrain};
  dispatch(kFloats + Types<int32_t, int64_t>(), operation.result, [&]<typename T>(T) {
    const bool is_float64 = exponent.type == ElementType::Float64;
    if constexpr (std::is_same_v<T, float>) {
      if (!is_float64) exponent.require(ElementType::Float32);
      operation.kernel = is_float64 ? float32_power_row<double> : float32_power_row<float>;
    } else if constexpr (std::is_same_v<T, double>) {
      exponent.require(ElementType::Float64);
      operation.kernel = costly_binary_row<Power, T, T, T>;
    } else {
      if (!is_float64) exponent.require(ElementType::Int64);
      operation.kernel = is_float64 ? costly_binary_row<Power, T, double, T>
                                    : costly_binary_row<Power, T, int64_t, T>;
    }
  });
  run_elementwise(call, 2, operation);
}

struct Remainder {
  template <typename T>
  T operator()(T a, T b) const {
    T rest;
    if constexpr (std::is_integral_v<T>) {
      if (b == 0) refuse("an integer is divided by zero");
      rest = std::is_signed_v<T> && b == T(-1) ? 0 : a % b;
    } else {
      rest = std::fmod(a, b);
      if (rest == 0 && !truncates) return std::copysign(T(0), b);
    }
    return truncates || rest == 0 || (rest < T(0)) == (b < T(0)) ? rest : T(rest + b);
  }

  bool truncates;
};

class Mod final : public Step {
 public:
  explicit Mod(const Attributes& attributes) : remainder_{attributes.flag("fmod")} {}

  void run(Call& call) const override {
    Elementwise operation{nullptr, call.input_as_is(0).type, &remainder_, kCostlyGrain};
    call.input_as_is(1).require(operation.result);
    dispatch(kNumbers, operation.result,
             [&]<typename T>(T) { operation.kernel = costly_binary_row<Remainder, T, T, T>; });
    run_elementwise(call, 2, operation);
  }

 private:
  Remainder remainder_;
};

const Registration kPow("Pow", power);
const Registration kMod("Mod", make<Mod>);

}  // namespace
}  // namespace ortcore::cpu

// Broadcast arithmetic on two tensors of one type.
#include "engine/arithmetic.h"

#include "engine/elementwise.h"
#include "kernels/elementwise.h"

namespace ortcore::cpu {
namespace {

struct Quotient {
  template <typename T>
  T operator()(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      if (b == 0) refuse("an integer is divided by zero");
      if (std::is_signed_v<T> && b == T(-1)) return Minus()(T(0), a);
    }
    return a / b;
  }
};

struct Rectified {
  template <typename T>
  T operator()(T x, T slope) const {
    return x < T(0) ? Times()(x, slope) : x;
  }
};

void float32_row(const Row& row) {
  const BinaryKind kind = *static_cast<const BinaryKind*>(row.settings);
  const float *a = row.operand<float>(0), *b = row.operand<float>(1);
  const ElementwiseKernels& kernels = elementwise_kernels();
  if (!row.advances[1]) return kernels.vector_scalar(kind, a, *b, row.result<float>(), row.length);
  if (!row.advances[0]) return kernels.scalar_vector(kind, *a, b, row.result<float>(), row.length);
  kernels.vector_vector(kind, a, b, row.result<float>(), row.length);
}

template <typename Function, BinaryKind kKind>
void arithmetic(Call& call) {
  static constexpr BinaryKind kSettings = kKind;
  const ElementType type = call.input_as_is(0).type;
  call.input_as_is(1).require(type);
  Elementwise operation{.result = type, .settings = &kSettings};
  dispatch(kNumbers, type, [&]<typename T>(T) {
    if constexpr (std::is_same_v<T, float>) {
      operation.kernel = float32_row;
    } else if constexpr (std::is_same_v<T, double>) {
      operation.kernel = binary_row<Function, T, T, T>;
    } else if constexpr (kKind == BinaryKind::Div || kKind == BinaryKind::PRelu) {
      operation.kernel = costly_binary_row<Function, T, T, T>;
    } else if constexpr (kKind == BinaryKind::Min || kKind == BinaryKind::Max) {
      operation.kernel = binary_row<Function, T, T, T>;
    } else {
      using Bits = std::make_unsigned_t<T>;  // Wrapping arithmetic does not depend on the sign.
      operation.kernel = binary_row<Function, Bits, Bits, Bits>;
    }
  });
  run_elementwise(call, 2, operation);
}

const Registration kAdd("Add", arithmetic<Plus, BinaryKind::Add>);
const Registration kSub("Sub", arithmetic<Minus, BinaryKind::Sub>);
const Registration kMul("Mul", arithmetic<Times, BinaryKind::Mul>);
const Registration kDiv("Div", arithmetic<Quotient, BinaryKind::Div>);
const Registration kMin("Min", arithmetic<Smaller, BinaryKind::Min>);
const Registration kMax("Max", arithmetic<Larger, BinaryKind::Max>);
const Registration kPRelu("PRelu", arithmetic<Rectified, BinaryKind::PRelu>);

}  // namespace
}  // namespace ortcore::cpu

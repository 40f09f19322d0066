// Comparisons, logic, bitwise operators and Where.
#include <cmath>
#include <functional>

#include "engine/elementwise.h"

namespace ortcore::cpu {
namespace {

// A comparison's result as a byte, which vectorises where a Bool does not.
template <typename Comparison>
struct Test {
  template <typename T>
  uint8_t operator()(T a, T b) const {
    return Comparison()(a, b);
  }
};

template <typename Operator>
struct OnTruth {
  uint8_t operator()(uint8_t a, uint8_t b) const { return Operator()(a != 0, b != 0); }
};

struct IsFalse {
  uint8_t operator()(uint8_t x) const { return x == 0; }
};

template <typename T>
using Signless = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                             std::type_identity<T>>::type;

ElementType common_type(Call& call) {
  call.input_as_is(1).require(call.input_as_is(0).type);
  return call.input_as_is(0).type;
}

// The table swaps the operands of Greater and GreaterOrEqual.
template <typename Comparison>
void compare(Call& call) {
  Elementwise operation{.result = ElementType::Bool};
  dispatch(kNumbers, common_type(call), [&]<typename T>(T) {
    using Read = std::conditional_t<std::is_same_v<Comparison, std::equal_to<>>, Signless<T>, T>;
    operation.kernel = binary_row<Test<Comparison>, Read, Read, uint8_t>;
  });
  run_elementwise(call, 2, operation);
}

template <typename Operator>
void logic(Call& call) {
  call.input_as_is(0).require(ElementType::Bool);
  run_elementwise(call, 2,
                  {binary_row<OnTruth<Operator>, uint8_t, uint8_t, uint8_t>, common_type(call)});
}

void equal(Call& call) {
  if (common_type(call) == ElementType::Bool) return logic<std::equal_to<>>(call);
  compare<std::equal_to<>>(call);
}

void logical_not(Call& call) {
  call.input_as_is(0).require(ElementType::Bool);
  run_elementwise(call, 1, {unary_row<IsFalse, uint8_t, uint8_t>, ElementType::Bool});
}

template <typename Operator>
void bitwise(Call& call) {
  Elementwise operation{.result = common_type(call)};
  dispatch(kIntegers, operation.result, [&]<typename T>(T) {
    operation.kernel = binary_row<Operator, Signless<T>, Signless<T>, Signless<T>>;
  });
  run_elementwise(call, 2, operation);
}

void bitwise_not(Call& call) {
  Elementwise operation{.result = call.input_as_is(0).type};
  dispatch(kIntegers, operation.result, [&]<typename T>(T) {
    operation.kernel = unary_row<std::bit_not<>, Signless<T>, Signless<T>>;
  });
  run_elementwise(call, 1, operation);
}

// A count that is negative, or the width or more, shifts every bit out.
struct Shifted {
  template <typename T>
  T operator()(T x, T count) const {
    if (uint64_t(count) >= 8 * sizeof(T)) return !left && x < T(0) ? T(-1) : T(0);
    return left ? T(uint64_t(x) << count) : T(x >> count);
  }

  bool left;
};

class BitShift final : public Step {
 public:
  explicit BitShift(const Attributes& attributes)
      : shifted_{attributes.choice("direction", {"RIGHT", "LEFT"}) == 1} {}

  void run(Call& call) const override {
    Elementwise operation{.result = common_type(call), .settings = &shifted_};
    dispatch(kIntegers, operation.result,
             [&]<typename T>(T) { operation.kernel = costly_binary_row<Shifted, T, T, T>; });
    run_elementwise(call, 2, operation);
  }

 private:
  Shifted shifted_;
};

// Implements both IsNaN and IsInf. Its flags say which kinds of value give true.
struct Classified {
  template <typename T>
  uint8_t operator()(T x) const {
    return (nan & (x != x)) | (positive & (x == T(INFINITY))) | (negative & (x == T(-INFINITY)));
  }

  bool nan, positive, negative;
};

class Classify final : public Step {
 public:
  explicit Classify(const Attributes& attributes)
      : classified_{attributes.flag("detect_nan"), attributes.flag("detect_positive"),
                    attributes.flag("detect_negative")} {}

  void run(Call& call) const override {
    Elementwise operation{.result = ElementType::Bool, .settings = &classified_};
    dispatch(kFloats, call.input_as_is(0).type,
             [&]<typename T>(T) { operation.kernel = unary_row<Classified, T, uint8_t>; });
    run_elementwise(call, 1, operation);
  }

 private:
  Classified classified_;
};

template <typename T, bool kFirstAdvances, bool kSecondAdvances>
void choose(const uint8_t* conditions, const T* a, const T* b, T* y, int64_t length) {
#pragma GCC ivdep
  for (int64_t i = 0; i < length; ++i) {
    const T first = a[kFirstAdvances ? i : 0], second = b[kSecondAdvances ? i : 0];
    y[i] = conditions[i] ? first : second;
  }
}

template <typename T>
void where_row(const Row& row) {
  const uint8_t* conditions = row.operand<uint8_t>(0);
  const T *a = row.operand<T>(1), *b = row.operand<T>(2);
  T* y = row.result<T>();
  if (!row.advances[0]) {
    const T* chosen = *conditions ? a : b;
    if (!row.advances[*conditions ? 1 : 2]) return void(std::fill_n(y, row.length, T(*chosen)));
    return void(std::memmove(y, chosen, row.length * sizeof(T)));
  }
  const auto loop = row.advances[1]
                        ? (row.advances[2] ? choose<T, true, true> : choose<T, true, false>)
                        : (row.advances[2] ? choose<T, false, true> : choose<T, false, false>);
  loop(conditions, a, b, y, row.length);
}

void where(Call& call) {
  const Slot& a = call.input_as_is(1);
  call.input_as_is(0).require(ElementType::Bool);
  call.input_as_is(2).require(a.type);
  Elementwise operation{.result = a.type};
  dispatch_width(a.width(), [&]<typename T>(T) { operation.kernel = where_row<T>; });
  run_elementwise(call, 3, operation);
}

const Registration kEqual("Equal", equal);
const Registration kLess("Less", compare<std::less<>>);
const Registration kLessOrEqual("LessOrEqual", compare<std::less_equal<>>);
const Registration kAnd("And", logic<std::bit_and<>>);
const Registration kOr("Or", logic<std::bit_or<>>);
const Registration kXor("Xor", logic<std::bit_xor<>>);
const Registration kNot("Not", logical_not);
const Registration kBitwiseAnd("BitwiseAnd", bitwise<std::bit_and<>>);
const Registration kBitwiseOr("BitwiseOr", bitwise<std::bit_or<>>);
const Registration kBitwiseXor("BitwiseXor", bitwise<std::bit_xor<>>);
const Registration kBitwiseNot("BitwiseNot", bitwise_not);
const Registration kBitShift("BitShift", make<BitShift>);
const Registration kClassify("Classify", make<Classify>);
const Registration kWhere("Where", where);

}  // namespace
}  // namespace ortcore::cpu

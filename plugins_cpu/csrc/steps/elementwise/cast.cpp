// Cast among bool, the integers and the floats of 16 bits or more.
#include <algorithm>
#include <bit>

#include "engine/arithmetic.h"
#include "engine/elementwise.h"
#include "kernels/functions.h"

namespace ortcore::cpu {
namespace {

float widen(BFloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

// Branch-free, and untouched by the flush-to-zero mode: no operand or result is subnormal.
float widen(Float16 value) {
  const uint32_t magnitude = value.bits & 0x7fffu;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  const uint32_t subnormal = std::bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  const uint32_t is_subnormal = -uint32_t(magnitude < 0x400);
  const uint32_t sign = (value.bits & 0x8000u) << 16;
  return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) | sign);
}

// Adding just under half a unit, and one more if the kept part is odd, rounds to nearest even.
uint32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

BFloat16 narrow(float value, BFloat16) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return {uint16_t((bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : round_off(bits, 16))};
}

Float16 narrow(float value, Float16) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const int32_t magnitude = bits & 0x7fffffff;
  // Once 0.5 is added, a float's last bit is worth 2^-24, as a subnormal float16's is.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  const uint32_t normal = magnitude >= 143 << 23 ? beyond : round_off(magnitude - (112 << 23), 13);
  const uint32_t is_subnormal = -uint32_t(magnitude < 113 << 23);
  return {uint16_t((subnormal & is_subnormal) | (normal & ~is_subnormal) | (bits >> 16 & 0x8000))};
}

// Rounds to odd, after which a second rounding to fewer bits gives what a single one would have.
template <typename From>
float to_odd_float(From value) {
  const float nearest = float(value);
  if constexpr (sizeof(From) < 4 || std::is_same_v<From, float>) {
    return nearest;
  } else {
    const double exact = double(value);
    if (nearest == exact || exact != exact) return nearest;
    const bool too_far = exact < 0 ? nearest < exact : nearest > exact;
    return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - too_far) | 1);
  }
}

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <typename To>
struct Converted {
  template <typename From>
  To operator()(From value) const {
    if constexpr (kIsHalf<From>) {
      return (*this)(widen(value));
    } else if constexpr (std::is_same_v<From, Bool>) {
      return (*this)(uint8_t(value.byte != 0));
    } else if constexpr (std::is_same_v<To, Bool>) {
      return value != 0;
    } else if constexpr (kIsHalf<To>) {
      return narrow(to_odd_float(value), To{});
    } else {
      return convert<To>(value);
    }
  }
};

// Models in float16 convert often, so these two have vector kernels.
void from_float16_row(const Row& row) {
  int64_t i =
      function_kernels().from_float16(row.operand<uint16_t>(0), row.result<float>(), row.length);
  for (; i < row.length; ++i) row.result<float>()[i] = widen(row.operand<Float16>(0)[i]);
}

void to_float16_row(const Row& row) {
  int64_t i =
      function_kernels().to_float16(row.operand<float>(0), row.result<uint16_t>(), row.length);
  for (; i < row.length; ++i)
    row.result<Float16>()[i] = narrow(row.operand<float>(0)[i], Float16{});
}

class Cast final : public Step {
 public:
  explicit Cast(const Attributes& attributes) {
    const int64_t to = attributes.integer("to");
    if (to <= 0 || to >= kElementTypeCount) refuse("there is no element type ", to);
    to_ = static_cast<ElementType>(to);
  }

  void run(Call& call) const override {
    const Slot& x = call.input_as_is(0);
    if (x.type == to_) return call.pass(0, x);
    constexpr auto kTypes = kNumbers + Types<Bool, Float16, BFloat16>();
    Elementwise operation{.result = to_};
    dispatch(kTypes, x.type, [&]<typename From>(From) {
      dispatch(kTypes, to_, [&]<typename To>(To) {
        if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
          // Only widening depends on a sign, and then only on the source's.
          using Source =
              std::conditional_t<sizeof(From) < sizeof(To), From, std::make_unsigned_t<From>>;
          using Bits = std::make_unsigned_t<To>;
          operation.kernel = unary_row<Converted<Bits>, Source, Bits>;
        } else if constexpr (std::is_same_v<From, Float16> && std::is_same_v<To, float>) {
          operation.kernel = from_float16_row;
        } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float16>) {
          operation.kernel = to_float16_row;
        } else {
          operation.kernel = unary_row<Converted<To>, From, To>;
        }
      });
    });
    run_elementwise(call, 1, operation);
  }

 private:
  ElementType to_;
};

// Gives float32 with float16's precision, but keeps a value that would become zero or infinite.
float rounded_within_range(float exact, float rounded) {
  const uint32_t bits = std::bit_cast<uint32_t>(rounded), magnitude = bits & 0x7fffffff;
  const uint32_t is_kept = -uint32_t((magnitude == 0) | (magnitude == 0x7f800000));
  return std::bit_cast<float>((std::bit_cast<uint32_t>(exact) & is_kept) | (bits & ~is_kept));
}

struct RoundedToFloat16 {
  template <typename From>
  float operator()(From value) const {
    return rounded_within_range(Converted<float>()(value), widen(Converted<Float16>()(value)));
  }
};

void round_float_row(const Row& row) {
  constexpr int64_t kChunk = 512;
  uint16_t halves[kChunk];
  float rounded[kChunk];
  for (int64_t start = 0; start < row.length; start += kChunk) {
    const int64_t count = std::min(kChunk, row.length - start);
    const float* x = row.operand<float>(0) + start;
    float* y = row.result<float>() + start;
    const int64_t narrowed = function_kernels().to_float16(x, halves, count);
    const int64_t done = function_kernels().from_float16(halves, rounded, narrowed);
#pragma GCC ivdep
    for (int64_t i = 0; i < done; ++i) y[i] = rounded_within_range(x[i], rounded[i]);
    for (int64_t i = done; i < count; ++i) y[i] = RoundedToFloat16()(x[i]);
  }
}

void round_to_float16(Call& call) {
  Elementwise operation{.result = ElementType::Float32};
  dispatch(kNumbers + Types<BFloat16>(), call.input_as_is(0).type, [&]<typename From>(From) {
    operation.kernel =
        std::is_same_v<From, float> ? round_float_row : unary_row<RoundedToFloat16, From, float>;
  });
  run_elementwise(call, 1, operation);
}

const Registration kCast("Cast", make<Cast>);
const Registration kRoundToFloat16("RoundToFloat16", round_to_float16);

}  // namespace
}  // namespace ortcore::cpu

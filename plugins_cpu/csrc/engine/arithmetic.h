// Binary functions that are defined for every input: integers wrap around, and NaN propagates.
#pragma once

#include <limits>
#include <type_traits>

#include "engine/types.h"

namespace ortcore::cpu {

// The type in which sums and products of T wrap. Narrow unsigned types would become signed ints.
template <typename T>
using Wrapping = std::conditional_t<std::is_floating_point_v<T>, T,
                                    std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;

struct Plus {
  template <typename T>
  T operator()(T a, T b) const {
    return T(Wrapping<T>(a) + Wrapping<T>(b));
  }
};

struct Minus {
  template <typename T>
  T operator()(T a, T b) const {
    return T(Wrapping<T>(a) - Wrapping<T>(b));
  }
};

struct Times {
  template <typename T>
  T operator()(T a, T b) const {
    return T(Wrapping<T>(a) * Wrapping<T>(b));
  }
};

struct Smaller {
  template <typename T>
  T operator()(T a, T b) const {
    return b < a || b != b ? b : a;
  }
};

struct Larger {
  template <typename T>
  T operator()(T a, T b) const {
    return a < b || b != b ? b : a;
  }
};

// A static_cast, except that a float beyond an integer type saturates, and NaN becomes zero.
template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (value >= From(Limits::max())) return Limits::max();
    if (value > From(Limits::min())) return To(value);
    return value == value ? Limits::min() : 0;
  } else {
    return To(value);
  }
}

}  // namespace ortcore::cpu

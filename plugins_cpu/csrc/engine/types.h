// The C++ type of each element type, and dispatch from element types to C++ types.
#pragma once

#include "engine/checks.h"
#include "ortcore/element_type.h"

namespace ortcore::cpu {

// NumPy lets a bool's byte hold any value, which C++'s bool must not.
struct Bool {
  uint8_t byte;
  Bool() = default;
  Bool(bool value) : byte(value) {}
  operator bool() const { return byte != 0; }
};

// Storage only. Arithmetic on these is done in float32, through `widen=True` in the kernel table.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// A handle that the run keeps valid; null is the empty string. `Caller` reads it.
struct Text {
  void* handle;
};

// clang-format off
template <typename T> inline constexpr ElementType kTypeOf = ElementType::Undefined;
template <> inline constexpr ElementType kTypeOf<float> = ElementType::Float32;
template <> inline constexpr ElementType kTypeOf<double> = ElementType::Float64;
template <> inline constexpr ElementType kTypeOf<Float16> = ElementType::Float16;
template <> inline constexpr ElementType kTypeOf<BFloat16> = ElementType::BFloat16;
template <> inline constexpr ElementType kTypeOf<int8_t> = ElementType::Int8;
template <> inline constexpr ElementType kTypeOf<int16_t> = ElementType::Int16;
template <> inline constexpr ElementType kTypeOf<int32_t> = ElementType::Int32;
template <> inline constexpr ElementType kTypeOf<int64_t> = ElementType::Int64;
template <> inline constexpr ElementType kTypeOf<uint8_t> = ElementType::UInt8;
template <> inline constexpr ElementType kTypeOf<uint16_t> = ElementType::UInt16;
template <> inline constexpr ElementType kTypeOf<uint32_t> = ElementType::UInt32;
template <> inline constexpr ElementType kTypeOf<uint64_t> = ElementType::UInt64;
template <> inline constexpr ElementType kTypeOf<Bool> = ElementType::Bool;
template <> inline constexpr ElementType kTypeOf<Text> = ElementType::String;
// clang-format on

// In a slot, a string is a `Text`, so steps move strings as they move any other element.
constexpr int slot_bits(ElementType type) {
  return type == ElementType::String ? 8 * sizeof(void*) : bit_width(type);
}

template <typename... T>
struct Types {};

template <typename... A, typename... B>
constexpr Types<A..., B...> operator+(Types<A...>, Types<B...>) {
  return {};
}

inline constexpr Types<float, double> kFloats;
inline constexpr Types<int64_t, int32_t, int16_t, int8_t> kSigned;
inline constexpr Types<uint8_t, uint16_t, uint32_t, uint64_t> kUnsigned;
inline constexpr auto kIntegers = kSigned + kUnsigned;
inline constexpr auto kNumbers = kFloats + kIntegers;

// Calls `body(T{})` for the T that `type` names: dispatch(kFloats, x.type, [&]<typename T>(T) {}).
template <typename... T, typename Body>
void dispatch(Types<T...>, ElementType type, Body&& body) {
  if (!((type == kTypeOf<T> && (body(T{}), true)) || ...)) refuse("it does not take ", type);
}

// Calls `body(T{})` for a T of `width` bytes, for steps that only move elements.
template <typename Body>
void dispatch_width(size_t width, Body&& body) {
  struct Wide {
    uint64_t halves[2];
  };
  // A complex number is aligned only as one of its parts is.
  struct Pair {
    uint32_t halves[2];
  };
  if (width == 4) return body(uint32_t{});
  if (width == 8) return body(Pair{});
  if (width == 1) return body(uint8_t{});
  if (width == 2) return body(uint16_t{});
  if (width == 16) return body(Wide{});
  refuse("it does not take elements of ", width, " bytes");
}

}  // namespace ortcore::cpu

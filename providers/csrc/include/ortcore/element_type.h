// ONNX's element types, numbered as in TensorProto.DataType.
#pragma once

#include <cstdint>
#include <iterator>

namespace ortcore {

enum class ElementType : int32_t {
  Undefined,
  Float32,
  UInt8,
  Int8,
  UInt16,
  Int16,
  Int32,
  Int64,
  String,
  Bool,
  Float16,
  Float64,
  UInt32,
  UInt64,
  Complex64,
  Complex128,
  BFloat16,
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  UInt4,
  Int4,
  Float4E2M1,
  Float8E8M0,
  UInt2,
  Int2,
  Float6E2M3,
  Float6E3M2,
};

struct ElementTraits {
  const char* name;  // As NumPy and ml_dtypes spell it.
  int bits;          // Zero for strings, which live outside the buffer's bytes.
};

inline constexpr ElementTraits kElementTraits[] = {
    {"undefined", 0},
    {"float32", 32},
    {"uint8", 8},
    {"int8", 8},
    {"uint16", 16},
    {"int16", 16},
    {"int32", 32},
    {"int64", 64},
    {"string", 0},
    {"bool", 8},
    {"float16", 16},
    {"float64", 64},
    {"uint32", 32},
    {"uint64", 64},
    {"complex64", 64},
    {"complex128", 128},
    {"bfloat16", 16},
    {"float8_e4m3fn", 8},
    {"float8_e4m3fnuz", 8},
    {"float8_e5m2", 8},
    {"float8_e5m2fnuz", 8},
    {"uint4", 4},
    {"int4", 4},
    {"float4_e2m1fn", 4},
    {"float8_e8m0fnu", 8},
    {"uint2", 2},
    {"int2", 2},
    {"float6_e2m3fn", 6},
    {"float6_e3m2fn", 6},
};

inline constexpr int kElementTypeCount = std::size(kElementTraits);

constexpr const char* name_of(ElementType type) {
  return kElementTraits[static_cast<int>(type)].name;
}

// Elements narrower than a byte are packed, the first in the lowest bits.
constexpr int bit_width(ElementType type) { return kElementTraits[static_cast<int>(type)].bits; }

}  // namespace ortcore

// A vector of floats as wide as the instruction set that this file is being compiled for.
//
// Only files in kernels/ include it. Everything they define must be inside the namespace
// `ortcore::cpu::ORTCORE_ISA`, and they must call no inline function or template from outside it
// (std::min, say): the linker keeps one copy of each, which could be another set's.
#pragma once

#include <cstdint>

#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
#include <immintrin.h>
#elif defined(ORTCORE_ISA_NEON)
#include <arm_neon.h>
#endif

#define ORTCORE_INLINE [[gnu::always_inline]] inline
#define ORTCORE_UNROLL _Pragma("GCC unroll 32")
#define ORTCORE_DO_NOT_UNROLL _Pragma("GCC unroll 1")

namespace ortcore::cpu::ORTCORE_ISA {

#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_EMULATED512)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(ORTCORE_ISA_AVX2)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(ORTCORE_ISA_NEON)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

inline constexpr float kInfinity = __builtin_inff();

// These have the arithmetic, bitwise and comparison operators, `?:` and `[]`, and mix with scalars.
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

ORTCORE_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
ORTCORE_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// Subtracting zero changes no value, not even -0, and compiles to a broadcast.
ORTCORE_INLINE Floats splat(float x) { return x - Floats{}; }

ORTCORE_INLINE Integers lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Integers numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));

ORTCORE_INLINE Floats load(const float* x) { return *reinterpret_cast<const UnalignedFloats*>(x); }
ORTCORE_INLINE void store(float* y, Floats v) { *reinterpret_cast<UnalignedFloats*>(y) = v; }

// Reads 0 <= `count` <= kLanes floats and nothing past them; the other lanes are zero.
ORTCORE_INLINE Floats load_first(const float* x, int64_t count) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), x);
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_maskload_ps(x, __m256i(lane_numbers() < static_cast<int32_t>(count)));
#else
  Floats v = {};
  for (int lane = 0; lane < kLanes && lane < count; ++lane) v[lane] = x[lane];
  return v;
#endif
}

ORTCORE_INLINE void store_first(float* y, Floats v, int64_t count) {
#if defined(ORTCORE_ISA_AVX512)
  _mm512_mask_storeu_ps(y, static_cast<__mmask16>((1u << count) - 1), v);
#elif defined(ORTCORE_ISA_AVX2)
  _mm256_maskstore_ps(y, __m256i(lane_numbers() < static_cast<int32_t>(count)), v);
#else
  for (int lane = 0; lane < kLanes && lane < count; ++lane) y[lane] = v[lane];
#endif
}

// The first `count` lanes of `v`, and `fill` in the others.
ORTCORE_INLINE Floats keep_first(Floats v, int64_t count, float fill) {
  return lane_numbers() < static_cast<int32_t>(count) ? v : splat(fill);
}

// a * b + c, rounded once where the instruction set has a fused multiply-add.
ORTCORE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(ORTCORE_ISA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// One-sided bounds: a NaN in `x` stays, and a NaN in `bound` is ignored. The AVX-512 calls are
// masked only because GCC 12 warns about its own header for the plain ones.
ORTCORE_INLINE Floats at_least(Floats x, Floats bound) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_maskz_max_ps(0xffff, bound, x);
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}

ORTCORE_INLINE Floats at_most(Floats x, Floats bound) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_maskz_min_ps(0xffff, bound, x);
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_min_ps(bound, x);
#else
  return bound < x ? bound : x;
#endif
}

ORTCORE_INLINE Floats square_root(Floats x) {
  // Compilers turn this loop into the set's one instruction.
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// As in NumPy, a NaN on either side wins.
ORTCORE_INLINE Floats maximum(Floats a, Floats b) { return b == b ? at_least(a, b) : b; }
ORTCORE_INLINE Floats minimum(Floats a, Floats b) { return b == b ? at_most(a, b) : b; }

ORTCORE_INLINE Floats clamp(Floats x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

ORTCORE_INLINE Floats absolute(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }

// `magnitude` must have a clear sign bit.
ORTCORE_INLINE Floats with_sign_of(Floats magnitude, Floats x) {
  return Floats(Bits(magnitude) | (Bits(x) & 0x80000000u));
}

// Lane i of the result is lane `lanes[i]` of `a` followed by `b`.
ORTCORE_INLINE Floats shuffle(Floats a, Floats b, Integers lanes) {
#ifdef __clang__
  Floats v;
  for (int i = 0; i < kLanes; ++i) v[i] = lanes[i] < kLanes ? a[lanes[i]] : b[lanes[i] - kLanes];
  return v;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

template <typename Combine>
ORTCORE_INLINE float reduce_lanes(Floats v, Combine combine) {
  ORTCORE_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    v = combine(v, shuffle(v, v, lane_numbers() ^ distance));
  }
  return v[0];
}

ORTCORE_INLINE float sum_of_lanes(Floats v) {
  return reduce_lanes(v, [](Floats a, Floats b) { return a + b; });
}

ORTCORE_INLINE float max_of_lanes(Floats v) {
  return reduce_lanes(v, [](Floats a, Floats b) { return maximum(a, b); });
}

}  // namespace ortcore::cpu::ORTCORE_ISA

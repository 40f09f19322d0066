// Three exact methods of adding, to each 32-bit lane, the dot product of its four unsigned bytes of
// A with its four signed bytes of B. Each prepares its operands once, for use in many sums.
#pragma once

#include "simd/vector.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace ortcore::cpu::ORTCORE_ISA {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));

// In each lane, the sum of the products of its two halves.
ORTCORE_INLINE Bits multiply_pairs(Shorts a, Shorts b) {
#if defined(ORTCORE_ISA_AVX512)
  return Bits(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(ORTCORE_ISA_AVX2)
  return Bits(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(ORTCORE_ISA_NEON)
  return Bits(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#elif defined(ORTCORE_ISA_BASELINE) && defined(__SSE2__)
  return Bits(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const Integers low = (Integers(Bits(a) << 16) >> 16) * (Integers(Bits(b) << 16) >> 16);
  return Bits(low) + Bits((Integers(a) >> 16) * (Integers(b) >> 16));
#endif
}

// Keeps a sum in its register, and its additions in order, or GCC spills the tile.
ORTCORE_INLINE void add_in_place(Bits& sum, Bits term) {
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  Bits v = sum;
  asm volatile("vpaddd %1, %0, %0" : "+v"(v) : "v"(term));
  sum = v;
#else
  sum += term;
#endif
}

// For any bytes, by widening them to 16 bits.
struct WideDot {
  static constexpr int kRows = 4;
  static constexpr uint32_t kOffset = 0;  // What `left` subtracts from each byte of A.

  struct Operand {
    Shorts even, odd;
  };
  ORTCORE_INLINE static Operand left(Bits a) {
    return {Shorts(UnsignedShorts(a) & 0xff), Shorts(UnsignedShorts(a) >> 8)};
  }
  ORTCORE_INLINE static Operand right(Bits b) {
    return {Shorts(UnsignedShorts(b) << 8) >> 8, Shorts(b) >> 8};
  }
  ORTCORE_INLINE static void add(Bits& sum, const Operand& a, const Operand& b) {
    add_in_place(sum, multiply_pairs(a.even, b.even));
    add_in_place(sum, multiply_pairs(a.odd, b.odd));
  }
};

struct UnpreparedDot {
  static constexpr uint32_t kOffset = 0;

  using Operand = Bits;
  ORTCORE_INLINE static Bits left(Bits a) { return a; }
  ORTCORE_INLINE static Bits right(Bits b) {
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
    asm("" : "+v"(b));  // Or GCC loads it again for each row.
#endif
    return b;
  }
};

#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
// Adds neighbouring products in 16 bits, so it is only for a B that is known not to overflow them.
struct NarrowDot : UnpreparedDot {
  static constexpr int kRows = 4;

  ORTCORE_INLINE static void add(Bits& sum, Bits a, Bits b) {
#if defined(ORTCORE_ISA_AVX512)
    const Shorts pairs = Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#else
    const Shorts pairs = Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#endif
    add_in_place(sum, multiply_pairs(pairs, Shorts{} + 1));
  }
};
#else
using NarrowDot = WideDot;
#endif

// One instruction, which not every processor of a set has: VNNI, or Arm's dot product. It is in
// assembly so that the compiler uses it nowhere else. The portable sets emulate VNNI's, which is
// how the tests reach this tile on any machine.
struct FusedDot : UnpreparedDot {
  static constexpr int kRows = 6;

#if defined(ORTCORE_ISA_NEON)
  static constexpr uint32_t kOffset = 128;
  ORTCORE_INLINE static Bits left(Bits a) { return a ^ 0x80808080u; }
#endif

  ORTCORE_INLINE static void add(Bits& sum, Bits a, Bits b) {
    Bits v = sum;
    // The assembler lists operands backwards: the signed one, the unsigned one, and the sum.
#if defined(ORTCORE_ISA_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(v) : "v"(a), "v"(b));
#elif defined(ORTCORE_ISA_AVX2)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(v) : "x"(a), "x"(b));
#elif defined(ORTCORE_ISA_NEON)
    asm volatile(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
                 : "+w"(v)
                 : "w"(a), "w"(b));
#else
    for (int shift = 0; shift < 32; shift += 8) {
      v += Bits(Integers(a >> shift & 0xff) * (Integers(b << (24 - shift)) >> 24));
    }
#endif
    sum = v;
  }
};

}  // namespace ortcore::cpu::ORTCORE_ISA

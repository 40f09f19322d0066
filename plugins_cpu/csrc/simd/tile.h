// The register tile that every matmul kernel accumulates into.
#pragma once

#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {

// The sums, one row of B and one element of A fill the registers: 6 x 64 floats on AVX-512.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kRegisters / 8;
inline constexpr int kPanelWidth = kTileVectors * kLanes;

inline constexpr int kCacheLine = 64;

// Prefetches memory into the level 2 cache, a step at a time. It may point anywhere.
struct Prefetcher {
  uintptr_t address;
  int64_t step;

  ORTCORE_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

// `Tile::accumulate` advances its prefetcher this often for every four steps of depth: enough for
// two tiles to fetch as much of B as one reads.
inline constexpr int kPrefetchesPerFour = 2 * kPanelWidth * sizeof(float) / kCacheLine;

// sum += a * b, in the register that holds `sum`. Given the intrinsic, GCC picks forms that move
// the sums from register to register, and then spills a full tile.
ORTCORE_INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  Floats v = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(v) : "v"(a), "v"(b));
  sum = v;
#else
  sum = multiply_add(a, b, sum);
#endif
}

// The same for a scalar in memory that is used once. AVX-512 broadcasts it within the multiply-add.
ORTCORE_INLINE void add_multiple(Floats& sum, const float& a, Floats b) {
#ifdef ORTCORE_ISA_AVX512
  Floats v = sum;
  asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(v) : "v"(b), "m"(a));
  sum = v;
#else
  add_product(sum, splat(a), b);
#endif
}

template <int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors] = {};

  // sums[r][c] += a[r][k * a_step] * b[k * b_step + c], for each k below `depth`.
  ORTCORE_INLINE void accumulate(const float* const (&a)[Rows], int64_t a_step, const float* b,
                                 int64_t b_step, int64_t depth, Prefetcher& prefetcher) {
    int64_t offset = 0;
    const auto step = [&]() __attribute__((always_inline)) {
      add_outer_product(a, offset, b);
      offset += a_step;
      b += b_step;
      // Hides the strides from the compiler, or each unrolled step would get its own pointers.
      asm("" : "+r"(offset), "+r"(b));
    };
    for (int64_t fours = depth / 4; fours > 0; --fours) {
      ORTCORE_UNROLL
      for (int k = 0; k < 4; ++k) {
        ORTCORE_UNROLL
        for (int i = k; i < kPrefetchesPerFour; i += 4) prefetcher.advance();
        step();
      }
    }
    ORTCORE_DO_NOT_UNROLL
    for (int64_t k = depth % 4; k > 0; --k) step();
  }

  ORTCORE_INLINE void add_outer_product(const float* const (&a)[Rows], int64_t offset,
                                        const float* b) {
    Floats row_of_b[Vectors];
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) row_of_b[v] = load(b + v * kLanes);
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if constexpr (Vectors == 1) {
        add_multiple(sums[r][0], a[r][offset], row_of_b[0]);
      } else {
        const Floats element = splat(a[r][offset]);
        ORTCORE_UNROLL
        for (int v = 0; v < Vectors; ++v) add_product(sums[r][v], element, row_of_b[v]);
      }
    }
  }

  // Calls visit(sum, row, first column) on each vector. Unrolled, so the sums stay in registers.
  template <typename Visit>
  ORTCORE_INLINE void for_each(Visit visit) {
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      ORTCORE_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(sums[r][v], r, v * kLanes);
    }
  }
};

// Calls `function.template operator()<N>()` with N equal to `n`, which lies in [1, Limit].
template <int Limit, typename Function>
ORTCORE_INLINE void with_constant(int64_t n, Function function) {
  if constexpr (Limit > 1) {
    if (n < Limit) return with_constant<Limit - 1>(n, function);
  }
  function.template operator()<Limit>();
}

}  // namespace ortcore::cpu::ORTCORE_ISA

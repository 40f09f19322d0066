// Accumulates a register tile while skipping the steps of depth at which all its rows are zero.
//
// After a Relu, a channel tends to be zero over whole regions of an image, so in a trained network
// a third of the steps add nothing. Skipping them changes no sum, provided that B is finite.
#pragma once

#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {

// Only these instruction sets turn a vector into a bit mask in one or two instructions.
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
inline constexpr bool kSkipsZeros = true;
#else
inline constexpr bool kSkipsZeros = false;
#endif

inline constexpr int64_t kStepsPerMask = 64;

// Bit i is set if any bit of lane i is.
ORTCORE_INLINE uint64_t nonzero_lanes(Bits v) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_test_epi32_mask(__m512i(v), __m512i(v));
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_movemask_ps(__m256(v == 0)) ^ 0xff;
#else
  uint64_t mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= uint64_t{v[lane] != 0} << lane;
  return mask;
#endif
}

// Bit i is set unless every row is zero at `first + i`, or that lies past `depth`.
template <int Rows>
ORTCORE_INLINE uint64_t nonzero_steps(const float* const (&a)[Rows], int64_t first, int64_t depth) {
  const auto lanes_from = [&](int64_t k) __attribute__((always_inline)) {
    Bits any = {};
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) any |= Bits(load(a[r] + first + k));
    return nonzero_lanes(any) << k;
  };
  uint64_t mask = 0;
  const int64_t count = depth - first;
  if (count >= kStepsPerMask) {
    ORTCORE_UNROLL
    for (int k = 0; k < kStepsPerMask; k += kLanes) mask |= lanes_from(k);
  } else {
    ORTCORE_DO_NOT_UNROLL
    for (int64_t k = 0; k + kLanes <= count; k += kLanes) mask |= lanes_from(k);
    // Steps that do not fill a vector are computed without looking for zeros.
    if (count > 0) mask |= ((uint64_t{1} << count % kLanes) - 1) << (count - count % kLanes);
  }
  return mask;
}

// As `Tile::accumulate`, for contiguous rows of A and a packed B. Returns how many steps it took.
template <int Rows, int Vectors>
ORTCORE_INLINE int64_t accumulate_nonzero(Tile<Rows, Vectors>& tile, const float* const (&a)[Rows],
                                          const float* b, int64_t depth, Prefetcher& prefetcher) {
  constexpr int kAdvances = (kPrefetchesPerFour + 3) / 4;
  int64_t taken = 0;
  uint64_t next = nonzero_steps(a, 0, depth);
  for (int64_t first = 0; first < depth; first += kStepsPerMask) {
    uint64_t mask = next;
    next = nonzero_steps(a, first + kStepsPerMask, depth);
    const int steps = __builtin_popcountll(mask);
    taken += steps;
    // The steps that are computed also prefetch on behalf of those that are skipped.
    const uint32_t nbytes =
        prefetcher.step * smaller(kStepsPerMask, depth - first) * kPrefetchesPerFour / 4;
    Prefetcher own = {prefetcher.address,
                      smaller(kCacheLine, nbytes / (steps * kAdvances | 1) + 1)};
    for (; mask; mask &= mask - 1) {
      const int64_t k = first + __builtin_ctzll(mask);
      ORTCORE_UNROLL
      for (int i = 0; i < kAdvances; ++i) own.advance();
      tile.add_outer_product(a, k, b + k * Vectors * kLanes);
    }
    prefetcher.address = own.address;
  }
  return taken;
}

}  // namespace ortcore::cpu::ORTCORE_ISA

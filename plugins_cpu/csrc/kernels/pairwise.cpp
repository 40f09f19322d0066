#include "kernels/pairwise.h"

#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

typedef double Doubles __attribute__((vector_size(sizeof(Floats))));

ORTCORE_INLINE Floats broadcast(float x) { return splat(x); }
ORTCORE_INLINE Doubles broadcast(double x) { return x - Doubles{}; }
ORTCORE_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
  return multiply_add(a, b, sum);
}
ORTCORE_INLINE Doubles add_product(Doubles sum, Doubles a, Doubles b) { return sum + a * b; }

template <typename T>
constexpr int kWidth = sizeof(Floats) / sizeof(T);
// The sums of a tile take half of the registers.
constexpr int kTileRows = 4, kTileVectors = kRegisters / 2 / kTileRows;

// A tile of one vector takes the `count` points that are left, which may be fewer than its lanes.
template <bool kDistance, int kRows, int kVectors, typename T>
void compare_tile(const Pairs<T>& pairs, int64_t row, int64_t first, int64_t count) {
  using Vector = decltype(broadcast(T()));
  const int64_t floats = count * sizeof(T) / sizeof(float);
  const T* x = pairs.x + row * pairs.features;
  Vector sums[kRows][kVectors] = {};
  for (int64_t feature = 0; feature < pairs.features; ++feature) {
    const auto* points =
        reinterpret_cast<const float*>(pairs.points + feature * pairs.stride + first);
    ORTCORE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto b = Vector(kVectors == 1 ? load_first(points, floats) : load(points + v * kLanes));
      ORTCORE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vector a = broadcast(x[r * pairs.features + feature]);
        sums[r][v] =
            kDistance ? add_product(sums[r][v], a - b, a - b) : add_product(sums[r][v], a, b);
      }
    }
  }
  ORTCORE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    auto* y = reinterpret_cast<float*>(pairs.y + (row + r) * pairs.stride + first);
    ORTCORE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      kVectors == 1 ? store_first(y, Floats(sums[r][v]), floats)
                    : store(y + v * kLanes, Floats(sums[r][v]));
    }
  }
}

template <bool kDistance, int kVectors, typename T>
void compare_columns(const Pairs<T>& pairs, int64_t first, int64_t count) {
  int64_t row = 0;
  for (; row + kTileRows <= pairs.rows; row += kTileRows) {
    compare_tile<kDistance, kTileRows, kVectors>(pairs, row, first, count);
  }
  for (; row < pairs.rows; ++row) compare_tile<kDistance, 1, kVectors>(pairs, row, first, count);
}

template <bool kDistance, typename T>
void compare(const Pairs<T>& pairs) {
  constexpr int kTileWidth = kTileVectors * kWidth<T>;
  int64_t first = 0;
  for (; first + kTileWidth <= pairs.count; first += kTileWidth) {
    compare_columns<kDistance, kTileVectors>(pairs, first, kTileWidth);
  }
  for (; first < pairs.count; first += kWidth<T>) {
    compare_columns<kDistance, 1>(pairs, first, smaller(kWidth<T>, pairs.count - first));
  }
}

}  // namespace

constinit const PairwiseKernels pairwise_kernels = {compare<true, float>, compare<true, double>,
                                                    compare<false, double>};

}  // namespace ortcore::cpu::ORTCORE_ISA

#include "kernels/convolution.h"

#include "simd/activation.h"
#include "simd/loops.h"
#include "simd/sparse_tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// Applies the epilogue to rows of sums, `width` apart, whose last vector is partial, and stores
// them.
[[gnu::noinline]] void finish_ragged(const IndirectGemm& gemm, float* sums, int64_t width,
                                     const int64_t* targets, int64_t rows) {
  const int64_t columns = gemm.columns;
  const auto read = [=](const float* row, int64_t j) {
    return j + kLanes <= columns ? load(row + j) : load_first(row + j, columns - j);
  };
  for (int64_t j = 0; j < width; j += kLanes) {
    const Floats bias = gemm.bias ? read(gemm.bias, j) : Floats{};
    for (int64_t r = 0; r < rows; ++r) {
      Floats sum = load(sums + r * width + j) + bias;
      if (gemm.addend) sum += read(gemm.addend + targets[r], j);
      store(sums + r * width + j, sum);
    }
  }
  if (gemm.activation.kind != UnaryKind::Identity) {
    elementwise_kernels.unary(gemm.activation, sums, sums, rows * width);
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* y = gemm.y + targets[r];
    const float* row = sums + r * width;
    const int64_t last = width - kLanes;
    for (int64_t j = 0; j < last; j += kLanes) store(y + j, load(row + j));
    if (last > 0) {
      store(y + columns - kLanes, load(row + columns - kLanes));
    } else {
      store_first(y, load(row), columns);
    }
  }
}

template <int Rows, int Vectors>
ORTCORE_INLINE void finish(const IndirectGemm& gemm, const SplitActivation& activation,
                           Tile<Rows, Vectors>& tile, const int64_t* targets) {
  constexpr int kWidth = Vectors * kLanes;
  alignas(Floats) float sums[Rows * kWidth];
  const auto spill = [&](Floats& sum, int i, int j) { store(sums + i * kWidth + j, sum); };
  if (gemm.columns < kWidth) {
    tile.for_each(spill);
    return finish_ragged(gemm, sums, kWidth, targets, Rows);
  }
  if (const float* bias = gemm.bias) {
    tile.for_each([=](Floats& sum, int, int j) { sum += load(bias + j); });
  }
  if (const float* addend = gemm.addend) {
    tile.for_each([=](Floats& sum, int i, int j) { sum += load(addend + targets[i] + j); });
  }
  if (activation.has_rest()) {
    tile.for_each(spill);
    activation.apply_rest(sums, Rows * kWidth);
    tile.for_each([&](Floats& sum, int i, int j) { sum = load(sums + i * kWidth + j); });
  } else if (gemm.activation.kind != UnaryKind::Identity) {
    tile.for_each(
        [&](Floats& sum, int, int) { sum = clamp(sum, activation.low, activation.high); });
  }
  float* y = gemm.y;
  tile.for_each([=](Floats& sum, int i, int j) { store(y + targets[i] + j, sum); });
}

// A narrow tile takes less time over each step, and has less of B to fetch.
template <int Vectors>
constexpr int kAdvancesPerFour = (kPrefetchesPerFour * Vectors + kTileVectors - 1) / kTileVectors;

// As `Tile::accumulate`, but the strides are constants, which saves updating them at each step.
template <int Rows, int Vectors>
ORTCORE_INLINE void accumulate_run(Tile<Rows, Vectors>& tile, const float* const (&a)[Rows],
                                   const float* b, int64_t depth, Prefetcher& prefetcher) {
  constexpr int kWidth = Vectors * kLanes;
  int64_t k = 0;
  for (; k < depth - 3; k += 4, b += 4 * kWidth) {
    asm("" : "+r"(k));  // Or each row would get a pointer that needs updating.
    ORTCORE_UNROLL
    for (int step = 0; step < 4; ++step) {
      ORTCORE_UNROLL
      for (int i = step; i < kAdvancesPerFour<Vectors>; i += 4) prefetcher.advance();
      const float* rows[Rows];
      ORTCORE_UNROLL
      for (int r = 0; r < Rows; ++r) rows[r] = a[r] + k;
      tile.add_outer_product(rows, step, b + step * kWidth);
    }
  }
  ORTCORE_DO_NOT_UNROLL
  for (; k < depth; ++k, b += kWidth) tile.add_outer_product(a, k, b);
}

// Computes rows [top, bottom), which are a whole number of tiles.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tiles(const IndirectGemm& gemm, int64_t top, int64_t bottom,
                                      Prefetcher& shared_prefetcher) {
  constexpr int kWidth = Vectors * kLanes;
  const SplitActivation activation(gemm.activation);
  Prefetcher prefetcher = shared_prefetcher;
  const bool may_skip = kSkipsZeros && gemm.b_is_finite && gemm.run_length >= 32;
  int64_t next_search = may_skip ? top : bottom;  // The next row whose tile looks for zeros.
  for (; top < bottom; top += Rows) {
    const int64_t* targets = gemm.targets + top;
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      for (int j = 0; j < kWidth; j += kCacheLine / sizeof(float)) {
        __builtin_prefetch(gemm.y + targets[r] + j, 1);
        if (gemm.addend) __builtin_prefetch(gemm.addend + targets[r] + j);
      }
    }
    Tile<Rows, Vectors> tile;
    const float* const* sources = gemm.sources + top;
    const auto for_each_run = [&](auto accumulate) __attribute__((always_inline)) {
      for (int64_t run = 0; run < gemm.runs; ++run) {
        const float* a[Rows];
        ORTCORE_UNROLL
        for (int r = 0; r < Rows; ++r) a[r] = sources[run * gemm.rows + r] + gemm.source_offset;
        accumulate(a, gemm.b + gemm.run_starts[run] * kWidth);
      }
    };
    if (kSkipsZeros && top >= next_search) {
      int64_t taken = 0;
      for_each_run([&](const auto& a, const float* b) __attribute__((always_inline)) {
        taken += accumulate_nonzero(tile, a, b, gemm.run_length, prefetcher);
      });
      // Looking for zeros costs a few percent, so it is done seldom while there are few.
      if (16 * taken > 15 * gemm.runs * gemm.run_length) next_search = top + 8 * Rows;
    } else {
      for_each_run([&](const auto& a, const float* b) __attribute__((always_inline)) {
        accumulate_run(tile, a, b, gemm.run_length, prefetcher);
      });
    }
    finish(gemm, activation, tile, targets);
  }
  shared_prefetcher = prefetcher;
}

template <int Vectors>
void multiply_panel(const IndirectGemm& gemm) {
  // A tile with an extra vector has room in the registers for fewer rows, and one with a single
  // vector needs more to hide the latency of its sums.
  constexpr int kRows = Vectors > kTileVectors ? 4 : Vectors == 1 ? 8 : kTileRows;
  const int64_t rows = gemm.rows, tiles = (rows + kRows - 1) / kRows;

  Prefetcher prefetcher = {reinterpret_cast<uintptr_t>(gemm.b), 0};
  const int64_t advances = tiles * gemm.runs * (gemm.run_length / 4) * kAdvancesPerFour<Vectors>;
  if (gemm.upcoming_bytes > 0 && advances > 0) {
    prefetcher = {gemm.upcoming,
                  smaller(kCacheLine, (gemm.upcoming_bytes + advances - 1) / advances)};
  }

  // A tile of few rows cannot hide the latency of its sums, so 16 rows are split as 6 + 5 + 5.
  const int64_t height = tiles >= kRows ? kRows : (rows + tiles - 1) / tiles;
  const int64_t tall_rows = (rows - tiles * (height - 1)) * height;
  with_constant<kRows>(height, [&]<int Rows>() {
    multiply_tiles<Rows, Vectors>(gemm, 0, tall_rows, prefetcher);
    if constexpr (Rows > 1) {
      if (tall_rows < rows) multiply_tiles<Rows - 1, Vectors>(gemm, tall_rows, rows, prefetcher);
    }
  });
}

void multiply(const IndirectGemm& gemm) {
  if (gemm.rows == 0 || gemm.columns == 0) return;
  with_constant<kTileVectors + 1>((gemm.columns + kLanes - 1) / kLanes,
                                  [&]<int Vectors>() { multiply_panel<Vectors>(gemm); });
}

// Lane i of the result is the sum of the lanes of `vectors[i]`. It overwrites `vectors`.
ORTCORE_INLINE Floats sums_of_lanes(Floats (&vectors)[kLanes]) {
  const Integers even = 2 * lane_numbers();
  ORTCORE_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    ORTCORE_UNROLL
    for (int i = 0; i < count; ++i) {
      const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = shuffle(a, b, even) + shuffle(a, b, even + 1);
    }
  }
  return vectors[0];
}

// Returns the dot products of kLanes rows, starting at `top`. Past the end, the last row repeats.
ORTCORE_INLINE Floats dot_products(const IndirectGemm& gemm, int64_t top) {
  const int64_t length = gemm.run_length, last = gemm.rows - 1;
  Floats sums[kLanes] = {};
  for (int64_t run = 0; run < gemm.runs; ++run) {
    const float* const* sources = gemm.sources + run * gemm.rows;
    const float* b = gemm.b + gemm.run_starts[run];
    const float* a[kLanes];
    ORTCORE_UNROLL
    for (int r = 0; r < kLanes; ++r) a[r] = sources[smaller(top + r, last)] + gemm.source_offset;
    const auto add = [&](int64_t k, auto read) __attribute__((always_inline)) {
      const Floats weights = read(b + k);
      ORTCORE_UNROLL
      for (int r = 0; r < kLanes; ++r) sums[r] = multiply_add(read(a[r] + k), weights, sums[r]);
    };
    int64_t k = 0;
    for (; k + kLanes <= length; k += kLanes) add(k, [](const float* x) { return load(x); });
    if (k < length) add(k, [=](const float* x) { return load_first(x, length - k); });
  }
  return sums_of_lanes(sums);
}

void multiply_column(const IndirectGemm& gemm) {
  constexpr int64_t kBlock = 64;
  const float bias = gemm.bias ? *gemm.bias : 0;
  alignas(Floats) float sums[kBlock];
  for (int64_t top = 0; top < gemm.rows; top += kBlock) {
    const int64_t rows = smaller(kBlock, gemm.rows - top);
    const int64_t* targets = gemm.targets + top;
    for (int64_t r = 0; r < rows; r += kLanes) store(sums + r, dot_products(gemm, top + r) + bias);
    for (int64_t r = 0; gemm.addend && r < rows; ++r) sums[r] += gemm.addend[targets[r]];
    elementwise_kernels.unary(gemm.activation, sums, sums, rows);
    for (int64_t r = 0; r < rows; ++r) gemm.y[targets[r]] = sums[r];
  }
}

}  // namespace

constinit const ConvolutionKernels convolution_kernels = {kLanes, kTileRows, kPanelWidth, multiply,
                                                          multiply_column};

}  // namespace ortcore::cpu::ORTCORE_ISA

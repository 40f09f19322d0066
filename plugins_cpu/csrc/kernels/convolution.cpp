#include "kernels/convolution.h"

#include "simd/activation.h"
#include "simd/loops.h"
#include "simd/sparse_tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// Whether a partial vector is loaded and stored as fast as a whole one.
constexpr bool kMasksAreFree = kLanes == 16;

// Applies the activation to rows of sums, `width` apart, and stores them.
[[gnu::noinline]] void activate_and_store(const IndirectGemm& gemm, float* sums, int64_t width,
                                          const int64_t* targets, int64_t rows) {
  if (gemm.activation.kind != UnaryKind::Identity) {
    elementwise_kernels.unary(gemm.activation, sums, sums, rows * width);
  }
  const int64_t columns = gemm.columns, last = width - kLanes;
  for (int64_t r = 0; r < rows; ++r) {
    float* y = gemm.y + targets[r];
    const float* row = sums + r * width;
    for (int64_t j = 0; j < last; j += kLanes) store(y + j, load(row + j));
    if (columns >= kLanes) {
      store(y + columns - kLanes, load(row + columns - kLanes));
    } else {
      store_first(y, load(row), columns);
    }
  }
}

// Applies the whole epilogue to such rows, whose last vector is partial.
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
  activate_and_store(gemm, sums, width, targets, rows);
}

template <int Rows, int Vectors>
ORTCORE_INLINE void finish(const IndirectGemm& gemm, const SplitActivation& activation,
                           Tile<Rows, Vectors>& tile, const int64_t* targets) {
  constexpr int kWidth = Vectors * kLanes;
  alignas(Floats) float sums[Rows * kWidth];
  const auto spill = [&](Floats& sum, int i, int j) { store(sums + i * kWidth + j, sum); };
  if (!kMasksAreFree && gemm.columns < kWidth) {
    tile.for_each(spill);
    return finish_ragged(gemm, sums, kWidth, targets, Rows);
  }
  const int64_t last_lanes = gemm.columns - (kWidth - kLanes);
  const auto is_masked = [](int j) { return kMasksAreFree && j == kWidth - kLanes; };
  const auto read = [=](const float* row, int j) {
    return is_masked(j) ? load_first(row + j, last_lanes) : load(row + j);
  };
  if (const float* bias = gemm.bias) {
    tile.for_each([=](Floats& sum, int, int j) { sum += read(bias, j); });
  }
  if (const float* addend = gemm.addend) {
    tile.for_each([=](Floats& sum, int i, int j) { sum += read(addend + targets[i], j); });
  }
  if (activation.has_rest()) {
    tile.for_each(spill);
    return activate_and_store(gemm, sums, kWidth, targets, Rows);
  }
  if (gemm.activation.kind != UnaryKind::Identity) {
    tile.for_each(
        [&](Floats& sum, int, int) { sum = clamp(sum, activation.low, activation.high); });
  }
  float* rows[Rows];
  ORTCORE_UNROLL
  for (int i = 0; i < Rows; ++i) rows[i] = gemm.y + targets[i];
  tile.for_each([&](Floats& sum, int i, int j) {
    is_masked(j) ? store_first(rows[i] + j, sum, last_lanes) : store(rows[i] + j, sum);
  });
}

// A narrow tile takes less time over each step, and has less of B to fetch.
template <int Vectors>
constexpr int kAdvancesPerFour = (kPrefetchesPerFour * Vectors + kTileVectors - 1) / kTileVectors;

// As `Tile::accumulate`, but the strides are constants, which saves updating them at each step.
template <int Rows, int Vectors>
ORTCORE_INLINE void accumulate_run(Tile<Rows, Vectors>& tile, const float* (&a)[Rows],
                                   const float* b, int64_t depth, Prefetcher& prefetcher) {
  constexpr int kWidth = Vectors * kLanes;
  for (const float* end = b + (depth & ~3) * kWidth; b != end; b += 4 * kWidth) {
    ORTCORE_UNROLL
    for (int step = 0; step < 4; ++step) {
      ORTCORE_UNROLL
      for (int i = step; i < kAdvancesPerFour<Vectors>; i += 4) prefetcher.advance();
      tile.add_outer_product(a, step, b + step * kWidth);
    }
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      a[r] += 4;
      asm("" : "+r"(a[r]));  // Or the compiler keeps each row's start too, and spills registers.
    }
  }
  ORTCORE_DO_NOT_UNROLL
  for (int64_t k = 0; k < (depth & 3); ++k, b += kWidth) tile.add_outer_product(a, k, b);
}

template <int Rows, int Width>
ORTCORE_INLINE void prefetch_tile(const float* tensor, const int64_t* targets) {
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    for (int j = 0; j < Width; j += kCacheLine / sizeof(float)) {
      __builtin_prefetch(tensor + targets[r] + j);
    }
  }
}

// Makes the compiler read settings again, instead of holding them in registers that the sums need.
ORTCORE_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// Computes tiles from the row `top` on, and returns the row after them. That is `bottom`, unless
// they skip zeros and one finds too few to pay for the search.
template <int Rows, int Vectors, bool SkipZeros>
[[gnu::noinline]] int64_t multiply_some_tiles(const IndirectGemm& gemm,
                                              const SplitActivation& activation, int64_t top,
                                              int64_t bottom, Prefetcher& shared_prefetcher) {
  constexpr int kWidth = Vectors * kLanes;
  Prefetcher prefetcher = shared_prefetcher;
  for (bool pays = true; top < bottom && pays; top += Rows) {
    const int64_t* targets = gemm.targets + top;
    if (gemm.addend) prefetch_tile<Rows, kWidth>(gemm.addend, targets);
    // A shallow tile would be over before its output came, and is slowed by asking for it.
    if (gemm.runs * gemm.run_length >= 128) prefetch_tile<Rows, kWidth>(gemm.y, targets);
    Tile<Rows, Vectors> tile;
    int64_t taken = 0;
    for (int64_t run = 0; run < gemm.runs; ++run) {
      const float* const* sources = gemm.sources + run * gemm.rows + top;
      const float *a[Rows], *b = gemm.b + gemm.run_starts[run] * kWidth;
      ORTCORE_UNROLL
      for (int r = 0; r < Rows; ++r) a[r] = sources[r] + gemm.source_offset;
      if constexpr (SkipZeros) {
        taken += accumulate_nonzero(tile, a, b, gemm.run_length, prefetcher);
      } else {
        accumulate_run(tile, a, b, gemm.run_length, prefetcher);
      }
      forget_loads();
    }
    finish(gemm, activation, tile, targets);
    if constexpr (SkipZeros) {
      pays = 16 * taken <= 15 * gemm.runs * gemm.run_length;
      ZeroSearch& search = *gemm.zero_search;
      const int64_t longer = smaller(2 * search.pause + 1, ZeroSearch::kLongestPause);
      search = pays ? ZeroSearch{0, ZeroSearch::kShortestPause} : ZeroSearch{search.pause, longer};
    }
  }
  shared_prefetcher = prefetcher;
  return top;
}

// Computes rows [top, bottom), which are a whole number of tiles.
template <int Rows, int Vectors>
void multiply_tiles(const IndirectGemm& gemm, int64_t top, int64_t bottom, Prefetcher& prefetcher) {
  const SplitActivation activation(gemm.activation);
  if constexpr (kSkipsZeros) {
    ZeroSearch* search = gemm.run_length >= 32 ? gemm.zero_search : nullptr;
    while (search && top < bottom) {
      if (const int64_t tiles = smaller(search->wait, (bottom - top) / Rows)) {
        search->wait -= tiles;
        top = multiply_some_tiles<Rows, Vectors, false>(gemm, activation, top, top + tiles * Rows,
                                                        prefetcher);
      } else {
        top = multiply_some_tiles<Rows, Vectors, true>(gemm, activation, top, bottom, prefetcher);
      }
    }
  }
  if (top < bottom)
    multiply_some_tiles<Rows, Vectors, false>(gemm, activation, top, bottom, prefetcher);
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

#include "kernels/convolution.h"

#include "simd/activation.h"
#include "simd/loops.h"
#include "simd/sparse_tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// Finishes and stores rows of sums, `width` apart, whose last vector is not all columns.
[[gnu::noinline]] void finish_ragged(const GatheredProduct& product, float* sums, int64_t width,
                                     const int64_t* targets, int64_t rows) {
  const int64_t columns = product.columns;
  const auto read = [=](const float* row, int64_t j) {
    return j + kLanes <= columns ? load(row + j) : load_first(row + j, columns - j);
  };
  for (int64_t j = 0; j < width; j += kLanes) {
    const Floats bias = product.bias ? read(product.bias, j) : Floats{};
    for (int64_t r = 0; r < rows; ++r) {
      Floats sum = load(sums + r * width + j) + bias;
      if (product.addend) sum += read(product.addend + targets[r], j);
      store(sums + r * width + j, sum);
    }
  }
  if (product.activation.kind != UnaryKind::Identity) {
    elementwise_kernels.unary(product.activation, sums, sums, rows * width);
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* y = product.y + targets[r];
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
ORTCORE_INLINE void finish(const GatheredProduct& product, const SplitActivation& activation,
                           Tile<Rows, Vectors>& tile, const int64_t* targets) {
  constexpr int kWidth = Vectors * kLanes;
  alignas(Floats) float sums[Rows * kWidth];
  const auto spill = [&](Floats& sum, int i, int j) { store(sums + i * kWidth + j, sum); };
  if (product.columns < kWidth) {
    tile.for_each(spill);
    return finish_ragged(product, sums, kWidth, targets, Rows);
  }
  if (const float* bias = product.bias) {
    tile.for_each([=](Floats& sum, int, int j) { sum += load(bias + j); });
  }
  if (const float* addend = product.addend) {
    tile.for_each([=](Floats& sum, int i, int j) { sum += load(addend + targets[i] + j); });
  }
  if (activation.has_rest()) {
    tile.for_each(spill);
    activation.apply_rest(sums, Rows * kWidth);
    tile.for_each([&](Floats& sum, int i, int j) { sum = load(sums + i * kWidth + j); });
  } else if (product.activation.kind != UnaryKind::Identity) {
    tile.for_each(
        [&](Floats& sum, int, int) { sum = clamp(sum, activation.low, activation.high); });
  }
  float* y = product.y;
  tile.for_each([=](Floats& sum, int i, int j) { store(y + targets[i] + j, sum); });
}

// Computes rows [top, bottom), which are a whole number of tiles.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tiles(const GatheredProduct& product, int64_t top, int64_t bottom,
                                      Prefetcher& shared_prefetcher) {
  constexpr int kWidth = Vectors * kLanes;
  const SplitActivation activation(product.activation);
  Prefetcher prefetcher = shared_prefetcher;
  const bool may_skip = kSkipsZeros && product.b_is_finite && product.run_length >= 32;
  int64_t next_search = may_skip ? top : bottom;  // The next row whose tile looks for zeros.
  for (; top < bottom; top += Rows) {
    const int64_t* targets = product.targets + top;
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      for (int j = 0; j < kWidth; j += kCacheLine / sizeof(float)) {
        __builtin_prefetch(product.y + targets[r] + j, 1);
        if (product.addend) __builtin_prefetch(product.addend + targets[r] + j);
      }
    }
    Tile<Rows, Vectors> tile;
    const float* const* sources = product.sources + top;
    const auto for_each_run = [&](auto accumulate) __attribute__((always_inline)) {
      for (int64_t run = 0; run < product.runs; ++run) {
        const float* a[Rows];
        ORTCORE_UNROLL
        for (int r = 0; r < Rows; ++r)
          a[r] = sources[run * product.rows + r] + product.source_offset;
        accumulate(a, product.b + product.run_starts[run] * kWidth);
      }
    };
    if (kSkipsZeros && top >= next_search) {
      int64_t taken = 0;
      for_each_run([&](const auto& a, const float* b) __attribute__((always_inline)) {
        taken += accumulate_nonzero(tile, a, b, product.run_length, prefetcher);
      });
      // Looking for zeros costs a few percent, so it is done seldom while there are few.
      if (16 * taken > 15 * product.runs * product.run_length) next_search = top + 8 * Rows;
    } else {
      for_each_run([&](const auto& a, const float* b) __attribute__((always_inline)) {
        tile.accumulate(a, 1, b, kWidth, product.run_length, prefetcher);
      });
    }
    finish(product, activation, tile, targets);
  }
  shared_prefetcher = prefetcher;
}

template <int Vectors>
void multiply_panel(const GatheredProduct& product) {
  // A tile with an extra vector has room in the registers for fewer rows.
  constexpr int kRows = Vectors > kTileVectors ? 4 : kTileRows;
  const int64_t rows = product.rows, tiles = (rows + kRows - 1) / kRows;

  Prefetcher prefetcher = {reinterpret_cast<uintptr_t>(product.b), 0};
  const int64_t advances = tiles * product.runs * (product.run_length / 4) * kPrefetchesPerFour;
  if (product.upcoming_bytes > 0 && advances > 0) {
    prefetcher = {product.upcoming,
                  smaller(kCacheLine, (product.upcoming_bytes + advances - 1) / advances)};
  }

  // A tile of few rows cannot hide the latency of its sums, so 16 rows are cut as 6 + 5 + 5.
  const int64_t height = tiles >= kRows ? kRows : (rows + tiles - 1) / tiles;
  const int64_t tall_rows = (rows - tiles * (height - 1)) * height;
  with_constant<kRows>(height, [&]<int Rows>() {
    multiply_tiles<Rows, Vectors>(product, 0, tall_rows, prefetcher);
    if constexpr (Rows > 1) {
      if (tall_rows < rows) multiply_tiles<Rows - 1, Vectors>(product, tall_rows, rows, prefetcher);
    }
  });
}

void multiply(const GatheredProduct& product) {
  if (product.rows == 0 || product.columns == 0) return;
  with_constant<kTileVectors + 1>((product.columns + kLanes - 1) / kLanes,
                                  [&]<int Vectors>() { multiply_panel<Vectors>(product); });
}

// Lane i of the result is the sum of the lanes of `vectors[i]`, which are used up.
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

// The products of a vector's worth of rows from `top`. Past the end, the last row repeats.
ORTCORE_INLINE Floats dot_products(const GatheredProduct& product, int64_t top) {
  const int64_t length = product.run_length, last = product.rows - 1;
  Floats sums[kLanes] = {};
  for (int64_t run = 0; run < product.runs; ++run) {
    const float* const* sources = product.sources + run * product.rows;
    const float* b = product.b + product.run_starts[run];
    const float* a[kLanes];
    ORTCORE_UNROLL
    for (int r = 0; r < kLanes; ++r) a[r] = sources[smaller(top + r, last)] + product.source_offset;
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

void multiply_column(const GatheredProduct& product) {
  constexpr int64_t kBlock = 64;
  const float bias = product.bias ? *product.bias : 0;
  alignas(Floats) float sums[kBlock];
  for (int64_t top = 0; top < product.rows; top += kBlock) {
    const int64_t rows = smaller(kBlock, product.rows - top);
    const int64_t* targets = product.targets + top;
    for (int64_t r = 0; r < rows; r += kLanes)
      store(sums + r, dot_products(product, top + r) + bias);
    for (int64_t r = 0; product.addend && r < rows; ++r) sums[r] += product.addend[targets[r]];
    elementwise_kernels.unary(product.activation, sums, sums, rows);
    for (int64_t r = 0; r < rows; ++r) product.y[targets[r]] = sums[r];
  }
}

}  // namespace

constinit const ConvolutionKernels convolution_kernels = {kLanes, kTileRows, kPanelWidth, multiply,
                                                          multiply_column};

}  // namespace ortcore::cpu::ORTCORE_ISA

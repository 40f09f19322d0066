#include "kernels/gemm.h"

#include "simd/loops.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// Applies the epilogue to a block of sums whose rows are `stride` apart, and stores it in `c` at
// (top, left). `stride` is a multiple of kLanes, and the block is initialised up to it.
[[gnu::noinline]] void finish(const Gemm& gemm, float* sums, int64_t stride, int64_t top,
                              int64_t left, int64_t rows, int64_t columns) {
  const Epilogue& epilogue = gemm.epilogue;
  const float alpha = epilogue.alpha;
  const auto add = [](Floats a, Floats b) { return a + b; };
  for (int64_t r = 0; r < rows; ++r) {
    float* row = sums + r * stride;
    if (alpha != 1) transform(row, stride, [=](Floats v) { return v * alpha; }, row);
    if (epilogue.bias) transform(row, columns, add, row, epilogue.bias + left);
    if (epilogue.addend) {
      transform(row, columns, add, row,
                epilogue.addend + (top + r) * epilogue.addend_stride + left);
    }
  }
  if (epilogue.activation.kind != UnaryKind::Identity) {
    elementwise_kernels.unary(epilogue.activation, sums, sums, rows * stride);
  }
  for (int64_t r = 0; r < rows; ++r) {
    transform(
        gemm.c + (top + r) * gemm.c_stride + left, columns, [](Floats v) { return v; },
        sums + r * stride);
  }
}

// The same, straight from the registers, for a tile that lies wholly inside `c`.
template <int Rows, int Vectors>
ORTCORE_INLINE void finish_whole(const Gemm& gemm, Tile<Rows, Vectors>& tile, int64_t top) {
  constexpr int kWidth = Vectors * kLanes;
  const Epilogue& epilogue = gemm.epilogue;
  if (const float alpha = epilogue.alpha; alpha != 1) {
    tile.for_each([=](Floats& sum, int, int) { sum *= alpha; });
  }
  if (const float* bias = epilogue.bias) {
    tile.for_each([=](Floats& sum, int, int j) { sum += load(bias + j); });
  }
  if (epilogue.addend) {
    const int64_t stride = epilogue.addend_stride;
    const float* addend = epilogue.addend + top * stride;
    tile.for_each([=](Floats& sum, int i, int j) { sum += load(addend + i * stride + j); });
  }
  if (epilogue.activation.kind != UnaryKind::Identity) {
    alignas(Floats) float sums[Rows * kWidth];
    tile.for_each([&](Floats& sum, int i, int j) { store(sums + i * kWidth + j, sum); });
    elementwise_kernels.unary(epilogue.activation, sums, sums, Rows * kWidth);
    tile.for_each([&](Floats& sum, int i, int j) { sum = load(sums + i * kWidth + j); });
  }
  const int64_t stride = gemm.c_stride;
  float* c = gemm.c + top * stride;
  tile.for_each([=](Floats& sum, int i, int j) { store(c + i * stride + j, sum); });
}

// Computes rows [top, bottom) of a panel, which is a whole number of tiles.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Gemm& gemm, int64_t top, int64_t bottom,
                                      Prefetcher& shared_prefetcher) {
  constexpr int kWidth = Vectors * kLanes;
  Prefetcher prefetcher = shared_prefetcher;
  for (; top < bottom; top += Rows) {
    const float* a[Rows];
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) a[r] = gemm.a.from(top + r, 0).data;
    if (prefetcher.step != 0) {
      const Epilogue& epilogue = gemm.epilogue;
      for (int64_t r = top; r < top + Rows; ++r) {
        // If a row straddles cache lines, the panel before has already fetched the first.
        constexpr int kLine = kCacheLine / sizeof(float);
        for (int j = smaller(kLine, kWidth) - 1; j < kWidth; j += kLine) {
          __builtin_prefetch(gemm.c + r * gemm.c_stride + j, 1);
          if (epilogue.addend) __builtin_prefetch(epilogue.addend + r * epilogue.addend_stride + j);
        }
      }
    }
    Tile<Rows, Vectors> tile;
    tile.accumulate(a, gemm.a.column_stride, gemm.b.data, gemm.b.row_stride, gemm.depth,
                    prefetcher);
    if (gemm.columns == kWidth) {
      finish_whole(gemm, tile, top);
    } else {
      alignas(Floats) float sums[Rows * kWidth];
      tile.for_each([&](Floats& sum, int i, int j) { store(sums + i * kWidth + j, sum); });
      finish(gemm, sums, kWidth, top, 0, Rows, gemm.columns);
    }
  }
  shared_prefetcher = prefetcher;
}

void multiply_panel(const Gemm& gemm, const void* upcoming, int64_t upcoming_bytes) {
  const int64_t rows = gemm.rows;
  if (rows == 0 || gemm.columns == 0) return;
  const int64_t tiles = (rows + kTileRows - 1) / kTileRows;

  Prefetcher prefetcher = {reinterpret_cast<uintptr_t>(gemm.b.data), 0};
  if (upcoming_bytes > 0 && gemm.depth >= 4) {
    const int64_t advances = tiles * (gemm.depth / 4) * kPrefetchesPerFour;
    prefetcher = {reinterpret_cast<uintptr_t>(upcoming),
                  smaller(kCacheLine, (upcoming_bytes + advances - 1) / advances)};
  }

  // A tile of few rows cannot hide the latency of its sums, so 16 rows are split as 6 + 5 + 5.
  const int64_t height = tiles >= kTileRows ? kTileRows : (rows + tiles - 1) / tiles;
  const int64_t tall_rows = (rows - tiles * (height - 1)) * height;
  with_constant<kTileVectors>((gemm.columns + kLanes - 1) / kLanes, [&]<int Vectors>() {
    with_constant<kTileRows>(height, [&]<int Rows>() {
      multiply_tiles<Rows, Vectors>(gemm, 0, tall_rows, prefetcher);
      if constexpr (Rows > 1) {
        if (tall_rows < rows) multiply_tiles<Rows - 1, Vectors>(gemm, tall_rows, rows, prefetcher);
      }
    });
  });
}

// The vector at column `j` of a panel's row.
template <bool kNarrow>
ORTCORE_INLINE Floats load_weights(const float* row, int j) {
  if constexpr (!kNarrow) return load(row + j);
  const Bits words = Bits(load(row + j % (kPanelWidth / 2)));
  return Floats(j < kPanelWidth / 2 ? words << 16 : words & 0xffff0000u);
}

void widen_panel(const float* packed, int64_t depth, float* panel) {
  for (int64_t k = 0; k < depth; ++k) {
    Tile<1, kTileVectors> row;
    row.for_each(
        [=](Floats& v, int, int j) { v = load_weights<true>(packed + k * (kPanelWidth / 2), j); });
    row.for_each([=](Floats& v, int, int j) { store(panel + k * kPanelWidth + j, v); });
  }
}

// One row reads several panels at once, for more chains of sums and more streams from memory.
constexpr int kPanels = 8 / kTileVectors;

template <bool kNarrow>
void multiply_row_of(const Gemm& gemm) {
  constexpr int kShare = kNarrow ? 2 : 1;
  const int64_t depth = gemm.depth;
  for (int64_t left = 0; left < gemm.columns; left += kPanels * kPanelWidth) {
    const int64_t columns = smaller(kPanels * kPanelWidth, gemm.columns - left);
    const float* panels[kPanels];
    for (int p = 0; p < kPanels; ++p) {
      panels[p] =
          gemm.b.data + (left + (p * kPanelWidth < columns ? p * kPanelWidth : 0)) / kShare * depth;
    }
    Tile<kPanels, kTileVectors> tile;
    for (int64_t k = 0; k < depth; ++k) {
      const Floats element = splat(*gemm.a.from(0, k).data);
      tile.for_each([&](Floats& sum, int p, int j) {
        sum = multiply_add(element,
                           load_weights<kNarrow>(panels[p] + k * (kPanelWidth / kShare), j), sum);
      });
    }
    alignas(Floats) float sums[kPanels * kPanelWidth];
    tile.for_each([&](Floats& sum, int p, int j) { store(sums + p * kPanelWidth + j, sum); });
    finish(gemm, sums, kPanels * kPanelWidth, 0, left, 1, columns);
  }
}

void multiply_row(const Gemm& gemm) {
  gemm.is_bfloat16 ? multiply_row_of<true>(gemm) : multiply_row_of<false>(gemm);
}

ORTCORE_INLINE float dot(const float* a, const float* b, int64_t count) {
  Tile<1, 4> tile;
  auto& sums = tile.sums[0];
  int64_t k = 0;
  for (; k + 4 * kLanes <= count; k += 4 * kLanes) {
    tile.for_each([&](Floats& sum, int, int j) {
      sum = multiply_add(load(a + k + j), load(b + k + j), sum);
    });
  }
  for (; k + kLanes <= count; k += kLanes)
    sums[0] = multiply_add(load(a + k), load(b + k), sums[0]);
  if (k < count) {
    sums[1] = multiply_add(load_first(a + k, count - k), load_first(b + k, count - k), sums[1]);
  }
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void multiply_by_dots(const Gemm& gemm) {
  constexpr int kHeight = 8, kWidth = 64;
  alignas(Floats) float sums[kHeight * kWidth];
  for (int64_t top = 0; top < gemm.rows; top += kHeight) {
    const int64_t rows = smaller(kHeight, gemm.rows - top);
    for (int64_t left = 0; left < gemm.columns; left += kWidth) {
      const int64_t columns = smaller(kWidth, gemm.columns - left);
      const int64_t stride = (columns + kLanes - 1) / kLanes * kLanes;
      for (int64_t i = 1; i <= rows; ++i) store(sums + i * stride - kLanes, Floats{});
      for (int64_t j = 0; j < columns; ++j) {
        for (int64_t i = 0; i < rows; ++i) {
          sums[i * stride + j] =
              dot(gemm.a.from(top + i, 0).data, gemm.b.from(0, left + j).data, gemm.depth);
        }
      }
      finish(gemm, sums, stride, top, left, rows, columns);
    }
  }
}

}  // namespace

constinit const GemmKernels gemm_kernels = {
    kTileRows, kPanelWidth, kPanels, multiply_panel, multiply_row, multiply_by_dots, widen_panel};

}  // namespace ortcore::cpu::ORTCORE_ISA

#include "kernels/integer_gemm.h"

#include "simd/dot.h"
#include "simd/integer_depthwise.h"
#include "simd/integer_epilogue.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

static_assert(kStripWidth % kPanelWidth == 0);

template <typename Dot, int Rows, int Vectors>
ORTCORE_INLINE void add_quad(Bits (&sums)[Rows][Vectors], const uint8_t* const (&a)[Rows],
                             int64_t offset, const uint32_t* b, Prefetcher& prefetcher) {
  prefetcher.advance();
  typename Dot::Operand right[Vectors];
  ORTCORE_UNROLL
  for (int v = 0; v < Vectors; ++v) right[v] = Dot::right(load_bits(b + v * kLanes));
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    uint32_t four;
    __builtin_memcpy(&four, a[r] + offset, sizeof four);
    const typename Dot::Operand left = Dot::left(four + Bits{});
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) Dot::add(sums[r][v], left, right[v]);
  }
}

// `Dot` takes the narrow quads, and `Other` the rest.
template <typename Dot, typename Other, int Rows, int Vectors>
ORTCORE_INLINE void multiply_tile(const IntegerGemm& p, const Strip& strip, int64_t row,
                                  const PanelHeader* panel, const ColumnTerms<Vectors>* terms,
                                  Prefetcher prefetcher) {
  const int64_t top = strip.top + row;
  const int64_t quads = (p.depth + 3) / 4, *const offsets = p.quad_offsets;
  const uint8_t* a[Rows];
  Bits sums[Rows][Vectors];
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    a[r] = p.a + (p.row_offsets ? p.row_offsets[top + r] : (top + r) * p.a_stride);
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = load_bits(panel->column_sums + v * kLanes) * Dot::kOffset +
                   (terms ? terms->offsets[v] : Bits{});
    }
  }
  const auto* b = reinterpret_cast<const uint32_t*>(panel + 1);
  if constexpr (__is_same(Dot, Other)) {
    for (int64_t quad = 0; offsets && quad < quads; ++quad, b += kPanelWidth) {
      add_quad<Dot>(sums, a, offsets[quad], b, prefetcher);
    }
    for (int64_t offset = 0; !offsets && offset < 4 * quads; offset += 4, b += kPanelWidth) {
      add_quad<Dot>(sums, a, offset, b, prefetcher);
    }
  } else {
    const auto offset_of = [&](int64_t quad) { return offsets ? offsets[quad] : 4 * quad; };
    const auto* order = reinterpret_cast<const uint16_t*>(b + quads * kPanelWidth);
    const uint16_t *const wide = order + panel->narrow_quads, *const end = order + quads;
    for (; order < wide; ++order) {
      add_quad<Dot>(sums, a, offset_of(*order), b + int64_t{*order} * kPanelWidth, prefetcher);
    }
    for (; order < end; ++order) {
      add_quad<Other>(sums, a, offset_of(*order), b + int64_t{*order} * kPanelWidth, prefetcher);
    }
  }
  if (terms) {
    Bits totals[Rows][Vectors];
    ORTCORE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      ORTCORE_UNROLL
      for (int v = 0; v < Vectors; ++v) totals[r][v] = sums[r][v];
    }
    requantize_tile(*terms, totals, Rows, top * p.y_stride + strip.left, p.y_stride, strip.columns);
    return;
  }
  int32_t* out = strip.sums + row * kStripWidth;
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) store_bits(out + r * kStripWidth + v * kLanes, sums[r][v]);
  }
}

// The epilogue is too short to hide its own cache misses, so its lines are fetched during the sums.
ORTCORE_INLINE void prefetch_results(const IntegerGemm& p, const Strip& strip, int64_t row,
                                     int64_t rows) {
  int64_t at = (strip.top + row) * p.y_stride + strip.left;
  if (p.result == IntegerResult::Float32) {
    for (; rows > 0; --rows, at += p.y_stride) {
      ORTCORE_UNROLL
      for (int j = 0; j < kPanelWidth; j += kCacheLine / sizeof(float)) {
        __builtin_prefetch(static_cast<float*>(p.y) + at + j, 0, 2);
        if (p.residual) __builtin_prefetch(p.residual + at + j, 0, 2);
      }
    }
  } else if (p.addend.data) {
    for (; rows > 0; --rows, at += p.y_stride) __builtin_prefetch(p.addend.data + at);
  }
}

// Computes `count` tiles, from row `row` of the strip on.
template <typename Dot, typename Other, int Rows, int Vectors>
[[gnu::noinline]] void multiply_tiles(const IntegerGemm& p, const Strip& strip, int64_t row,
                                      int64_t count, const PanelHeader* panel,
                                      const ColumnTerms<Vectors>* __restrict terms,
                                      Prefetcher& prefetcher) {
  for (; count > 0; --count, row += Rows) {
    prefetch_results(p, strip, row, Rows);
    multiply_tile<Dot, Other, Rows, Vectors>(p, strip, row, panel, terms, prefetcher);
    prefetcher.address += (p.depth + 3) / 4 * prefetcher.step;
  }
}

// The tiles are of nearly equal heights, since one of a row or two could not hide the latency of
// its additions. They share the prefetching of the next panel evenly.
template <typename Dot, typename Other = Dot, int Vectors = kTileVectors>
void multiply_rows(const IntegerGemm& p, const Strip& strip, const PanelHeader* panel) {
  const int tiles = int(strip.rows + Dot::kRows - 1) / Dot::kRows;
  const int height = int(strip.rows) / tiles, taller = int(strip.rows) % tiles;
  const int64_t quads = (p.depth + 3) / 4;
  Prefetcher prefetcher = {reinterpret_cast<uintptr_t>(panel + 1) + quads * (4 * kPanelWidth + 2),
                           smaller(kCacheLine, 4 * kPanelWidth / tiles + 1)};
  const ColumnTerms<Vectors> terms(p, strip, 0);
  const auto multiply = [&](int rows, int64_t row, int64_t count) {
    if (count == 0) return;
    with_constant<Dot::kRows>(rows, [&]<int Rows>() {
      multiply_tiles<Dot, Other, Rows, Vectors>(p, strip, row, count, panel,
                                                strip.sums ? nullptr : &terms, prefetcher);
    });
  };
  multiply(height + 1, 0, taller);
  multiply(height, taller * (height + 1), tiles - taller);
}

void multiply_panel(DotMethod method, const IntegerGemm& p, const Strip& strip,
                    const PanelHeader* panel) {
  if (method == DotMethod::Wide) return multiply_rows<WideDot>(p, strip, panel);
  if (method == DotMethod::Narrow) return multiply_rows<NarrowDot>(p, strip, panel);
  if (method == DotMethod::Mixed) return multiply_rows<NarrowDot, WideDot>(p, strip, panel);
  with_constant<kTileVectors>((strip.columns + kLanes - 1) / kLanes, [&]<int Vectors>() {
    multiply_rows<FusedDot, FusedDot, Vectors>(p, strip, panel);
  });
}

// Applies the zero points whose terms differ from row to row.
void correct_rows(const IntegerGemm& p, const Strip& strip) {
  for (int64_t j = 0; j < strip.columns; j += kLanes) {
    const Bits b_zero = Bits(load_columns(p.b_zero, strip, j, 0));
    const Bits column_sums = p.a_zero.step ? load_bits(strip.column_sums + j) : Bits{};
    for (int64_t r = 0; r < strip.rows; ++r) {
      int32_t* sums = strip.sums + r * kStripWidth + j;
      const uint32_t a_zero = p.a_zero.at(strip.top + r, 0);
      Bits v = load_bits(sums) - column_sums * a_zero;
      if (p.b_zero.data) v -= b_zero * (p.row_sums[strip.top + r] - a_zero * uint32_t(p.depth));
      store_bits(sums, v);
    }
  }
}

// Finishes `count` columns from column `j`. The sums of the columns after them are never stored.
ORTCORE_INLINE void finish_columns(const IntegerGemm& p, const Strip& strip, int64_t j,
                                   int64_t count) {
  const ColumnTerms<4> terms(p, strip, j);
  // The stores below could alias anything that is not a local variable.
  const int64_t rows = strip.rows, stride = p.y_stride, first = strip.top * stride + strip.left + j;
  const float* const row_scales = p.a_scale.step ? p.a_scale.data + strip.top : nullptr;
  int32_t* sums = strip.sums + j;
  Floats values[4];
  const auto total = [&](int v) __attribute__((always_inline)) {
    return load_bits(sums + v * kLanes) + terms.offsets[v];
  };
  const auto scale = [&](int64_t r) __attribute__((always_inline)) {
    ORTCORE_UNROLL
    for (int v = 0; v < 4; ++v) {
      const Floats factor = row_scales ? row_scales[r] * terms.factors[v] : terms.factors[v];
      values[v] = __builtin_convertvector(Integers(total(v)), Floats) * factor + terms.biases[v];
    }
  };
  if (p.result == IntegerResult::Int32) {
    int32_t* y = static_cast<int32_t*>(p.y) + first;
    for (int64_t r = 0; r < rows; ++r, sums += kStripWidth, y += stride) {
      ORTCORE_UNROLL
      for (int v = 0; v < 4; ++v) store_bits(sums + v * kLanes, total(v));
      __builtin_memcpy(y, sums, count * sizeof(int32_t));
    }
  } else if (p.result == IntegerResult::Float32) {
    // Values that await an activation replace their sums.
    const bool stays = p.activation.kind != UnaryKind::Identity;
    float* y = stays ? reinterpret_cast<float*>(sums) : static_cast<float*>(p.y) + first;
    const int64_t y_stride = stays ? kStripWidth : stride;
    const float* const residual = p.residual ? p.residual + first : nullptr;
    for (int64_t r = 0; r < rows; ++r, sums += kStripWidth, y += y_stride) {
      scale(r);
      ORTCORE_UNROLL
      for (int v = 0; v < 4; ++v) {
        const int64_t at = r * stride + v * kLanes, rest = count - v * kLanes;
        if (rest >= kLanes) {
          store(y + v * kLanes, residual ? values[v] + load(residual + at) : values[v]);
        } else if (rest > 0) {
          if (residual) values[v] += load_first(residual + at, rest);
          store_first(y + v * kLanes, values[v], rest);
        }
      }
    }
  } else {
    for (int64_t r = 0; r < rows; ++r, sums += kStripWidth) {
      scale(r);
      terms.write<true>(values, first + r * stride, count);
    }
  }
}

void finish(const IntegerGemm& p, const Strip& strip) {
  if (p.b_zero.data || p.a_zero.step) correct_rows(p, strip);
  int64_t j = 0;
  for (; j + kByteLanes <= strip.columns; j += kByteLanes) finish_columns(p, strip, j, kByteLanes);
  if (j < strip.columns) finish_columns(p, strip, j, strip.columns - j);
  if (p.result != IntegerResult::Float32 || p.activation.kind == UnaryKind::Identity) return;
  // One long call is much faster than one for each row.
  float* values = reinterpret_cast<float*>(strip.sums);
  const bool is_full = strip.columns == kStripWidth;
  if (is_full) elementwise_kernels.unary(p.activation, values, values, strip.rows * kStripWidth);
  for (int64_t r = 0; r < strip.rows; ++r, values += kStripWidth) {
    float* y = static_cast<float*>(p.y) + (strip.top + r) * p.y_stride + strip.left;
    if (is_full) {
      ORTCORE_UNROLL
      for (int k = 0; k < kStripWidth; k += kLanes) store_bits(y + k, load_bits(values + k));
    } else {
      elementwise_kernels.unary(p.activation, values, y, strip.columns);
    }
  }
}

int32_t copy_row(const uint8_t* __restrict x, uint8_t flip, uint8_t* __restrict y, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += uint8_t(x[i] ^ flip);
  if (y) {
    for (int64_t i = 0; i < count; ++i) y[i] = x[i] ^ flip;
  }
  return sum;
}

void multiply_depthwise(DotMethod method, const IntegerGemm& p, const Strip& strip,
                        const PanelHeader* const* panels) {
  const auto multiply = [&]<typename Dot>(Dot) {
    for (int64_t j = 0; j < strip.columns; j += kByteLanes) {
      const bool is_usual = p.depth == 9 && !p.b_zero.data;
      (is_usual ? sum_taps<Dot, 9> : sum_taps<Dot, 0>)(p, strip, j, panels);
    }
  };
  if (method == DotMethod::Fused) return multiply(FusedDot());
  method == DotMethod::Narrow ? multiply(NarrowDot()) : multiply(WideDot());
}

}  // namespace

constinit const IntegerGemmKernels integer_gemm_kernels = {kPanelWidth, multiply_panel,
                                                           multiply_depthwise, finish, copy_row};

}  // namespace ortcore::cpu::ORTCORE_ISA

#include "kernels/integer_gemm.h"

#include "simd/dot.h"
#include "simd/rounding.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

static_assert(kStripWidth % kPanelWidth == 0);

typedef uint32_t StoredBits __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));

ORTCORE_INLINE Bits load_bits(const void* x) { return *static_cast<const StoredBits*>(x); }
ORTCORE_INLINE void store_bits(void* y, Bits v) { *static_cast<StoredBits*>(y) = v; }

template <typename Dot, int Rows>
ORTCORE_INLINE void add_quad(Bits (&sums)[Rows][kTileVectors], const uint8_t* a, int64_t a_stride,
                             const uint32_t* b, Prefetcher& prefetcher) {
  ORTCORE_UNROLL
  for (int line = 0; line < 4 * kPanelWidth / kCacheLine; ++line) prefetcher.advance();
  typename Dot::Operand right[kTileVectors];
  ORTCORE_UNROLL
  for (int v = 0; v < kTileVectors; ++v) right[v] = Dot::right(load_bits(b + v * kLanes));
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    uint32_t four;
    __builtin_memcpy(&four, a + r * a_stride, sizeof four);
    const typename Dot::Operand left = Dot::left(four + Bits{});
    ORTCORE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) Dot::add(sums[r][v], left, right[v]);
  }
}

// `Dot` takes the narrow quads, and `Other` the rest.
template <typename Dot, typename Other, int Rows>
void multiply_tile(const uint8_t* a, int64_t a_stride, int64_t quads, const PanelHeader* panel,
                   int32_t* out) {
  Bits sums[Rows][kTileVectors];
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ORTCORE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      sums[r][v] = load_bits(panel->column_sums + v * kLanes) * Dot::kOffset;
    }
  }
  const auto* b = reinterpret_cast<const uint32_t*>(panel + 1);
  const int64_t panel_bytes = sizeof(PanelHeader) + quads * (4 * kPanelWidth + 2);
  Prefetcher prefetcher = {reinterpret_cast<uintptr_t>(b) + panel_bytes, kCacheLine};
  if constexpr (__is_same(Dot, Other)) {
    for (int64_t quad = 0; quad < quads; ++quad, a += 4, b += kPanelWidth) {
      add_quad<Dot>(sums, a, a_stride, b, prefetcher);
    }
  } else {
    const auto* order = reinterpret_cast<const uint16_t*>(b + quads * kPanelWidth);
    const uint16_t *const wide = order + panel->narrow_quads, *const end = order + quads;
    for (; order < wide; ++order) {
      const int64_t quad = *order;
      add_quad<Dot>(sums, a + 4 * quad, a_stride, b + quad * kPanelWidth, prefetcher);
    }
    for (; order < end; ++order) {
      const int64_t quad = *order;
      add_quad<Other>(sums, a + 4 * quad, a_stride, b + quad * kPanelWidth, prefetcher);
    }
  }
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ORTCORE_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      store_bits(out + r * kStripWidth + v * kLanes, sums[r][v]);
  }
}

template <typename Dot, typename Other = Dot>
void multiply_tiles(const uint8_t* a, int64_t a_stride, int64_t rows, int64_t quads,
                    const PanelHeader* panel, int32_t* sums) {
  for (int64_t top = 0; top < rows; top += Dot::kRows) {
    with_constant<Dot::kRows>(smaller(Dot::kRows, rows - top), [&]<int Rows>() {
      multiply_tile<Dot, Other, Rows>(a + top * a_stride, a_stride, quads, panel,
                                      sums + top * kStripWidth);
    });
  }
}

void multiply_panel(DotMethod method, const uint8_t* a, int64_t a_stride, int64_t rows,
                    int64_t quads, const PanelHeader* panel, int32_t* sums) {
  const auto multiply = method == DotMethod::Fused    ? multiply_tiles<FusedDot>
                        : method == DotMethod::Narrow ? multiply_tiles<NarrowDot>
                        : method == DotMethod::Mixed  ? multiply_tiles<NarrowDot, WideDot>
                                                      : multiply_tiles<WideDot>;
  multiply(a, a_stride, rows, quads, panel, sums);
}

// Copies the part of `values` that belongs to a strip, and pads it with `otherwise`.
template <typename T>
struct Columns {
  ORTCORE_INLINE Columns(PerLine<T> values, const Strip& strip, T otherwise) {
    const T fill = values.at(strip.left, otherwise);
    for (T& element : data) element = fill;
    if (values.step == 0) return;
    for (int64_t j = 0; j < strip.columns; ++j) data[j] = values.data[strip.left + j];
  }

  alignas(64) T data[kStripWidth];
};

// Applies the zero points and the integer bias.
void correct(const IntegerGemm& p, const Strip& strip) {
  Columns<int32_t> offsets(p.integer_bias, strip, 0);
  const Columns<int32_t> b_zero(p.b_zero, strip, 0);
  const auto take_a_zero = [&](int32_t* sums, uint32_t a_zero) {
    for (int64_t j = 0; j < strip.columns; j += kLanes) {
      store_bits(sums + j, load_bits(sums + j) - load_bits(strip.column_sums + j) * a_zero);
    }
  };
  if (p.a_zero.data && p.a_zero.step == 0) take_a_zero(offsets.data, *p.a_zero.data);
  for (int64_t r = 0, columns = strip.columns; r < strip.rows; ++r) {
    int32_t* sums = strip.sums + r * kStripWidth;
    const uint32_t a_zero = p.a_zero.at(strip.top + r, 0);
    if (p.a_zero.step != 0) take_a_zero(sums, a_zero);
    const bool has_b_zero = p.b_zero.data;
    const uint32_t row_sum =
        has_b_zero ? p.row_sums[strip.top + r] - a_zero * uint32_t(p.depth) : 0;
    for (int64_t j = 0; j < columns; j += kLanes) {
      Bits v = load_bits(sums + j) + load_bits(offsets.data + j);
      if (has_b_zero) v -= load_bits(b_zero.data + j) * row_sum;
      store_bits(sums + j, v);
    }
  }
}

// A one-pass epilogue for quantised convolutions, where only the sums differ from row to row.
void requantize(const IntegerGemm& p, const Strip& strip, const float* factors) {
  const Columns<int32_t> bias(p.integer_bias, strip, 0);
  const uint32_t a_zero = p.a_zero.at(0, 0);
  const int32_t low = p.result == IntegerResult::Int8 ? -128 : 0, y_zero = p.y_zero;
  const int64_t rows = strip.rows, y_stride = p.y_stride;
  for (int64_t j = 0; j < strip.columns; j += kLanes) {
    Bits offset = load_bits(bias.data + j);
    if (a_zero) offset -= load_bits(strip.column_sums + j) * a_zero;
    const Floats factor = load(factors + j);
    const int32_t* sums = strip.sums + j;
    uint8_t* y = static_cast<uint8_t*>(p.y) + strip.top * y_stride + strip.left + j;
    const auto write = [&](int64_t count) __attribute__((always_inline)) {
      for (int64_t r = 0; r < rows; ++r) {
        const Integers total = Integers(load_bits(sums + r * kStripWidth) + offset);
        const Floats steps = __builtin_convertvector(total, Floats) * factor;
        store_bytes(y + r * y_stride, to_quantized(steps, y_zero, low, low + 255), count);
      }
    };
    strip.columns - j >= kLanes ? write(kLanes) : write(strip.columns - j);
  }
}

void finish(const IntegerGemm& gemm, const Strip& strip) {
  const IntegerGemm p = gemm;  // The stores below cannot alias a local copy.
  Columns<float> factors(p.b_scale, strip, 1);
  const float common = p.alpha * (p.a_scale.step ? 1 : p.a_scale.at(0, 1));
  for (float& factor : factors.data) factor = common * factor / p.y_scale;
  const bool to_bytes = p.result == IntegerResult::Int8 || p.result == IntegerResult::UInt8;
  if (to_bytes && !p.b_zero.data && !p.a_zero.step && !p.a_scale.step) {
    return requantize(p, strip, factors.data);
  }
  correct(p, strip);
  const Columns<float> bias(p.bias, strip, -0.0f);
  const int32_t low = p.result == IntegerResult::Int8 ? -128 : 0;
  const int64_t columns = strip.columns;

  for (int64_t r = 0; r < strip.rows; ++r) {
    const int32_t* sums = strip.sums + r * kStripWidth;
    const int64_t at = (strip.top + r) * p.y_stride + strip.left;
    const float row_factor = p.a_scale.step ? p.a_scale.data[strip.top + r] : 1;
    const auto scaled = [&](int64_t j) __attribute__((always_inline)) {
      return __builtin_convertvector(Integers(load_bits(sums + j)), Floats) *
             (row_factor * load(factors.data + j));
    };
    if (p.result == IntegerResult::Int32) {
      __builtin_memcpy(static_cast<int32_t*>(p.y) + at, sums, columns * sizeof(int32_t));
    } else if (p.result == IntegerResult::Float32) {
      float* y = static_cast<float*>(p.y) + at;
      int64_t j = 0;
      for (; j + kLanes <= columns; j += kLanes) {
        const Floats v = scaled(j) + load(bias.data + j);
        store(y + j, p.residual ? v + load(p.residual + at + j) : v);
      }
      if (const int64_t rest = columns - j) {
        const Floats v = scaled(j) + load(bias.data + j);
        store_first(y + j, p.residual ? v + load_first(p.residual + at + j, rest) : v, rest);
      }
      if (p.activation.kind != UnaryKind::Identity) {
        elementwise_kernels.unary(p.activation, y, y, columns);
      }
    } else {
      for (int64_t j = 0; j < columns; j += kLanes) {
        store_bytes(static_cast<uint8_t*>(p.y) + at + j,
                    to_quantized(scaled(j), p.y_zero, low, low + 255),
                    smaller(kLanes, columns - j));
      }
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

ORTCORE_INLINE Bits load_bytes(const uint8_t* x) {
#if defined(ORTCORE_ISA_AVX512)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x));
  return Bits(_mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(ORTCORE_ISA_AVX2)
  return Bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(x))));
#else
  Bits v = {};
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = x[lane];
  return v;
#endif
}

// Continues from channel `i` while `Vectors` whole vectors remain, and returns where it stopped.
template <int Vectors>
ORTCORE_INLINE int64_t sum_vectors(const uint8_t* const* x, const uint32_t* weights, int64_t taps,
                                   int64_t first, int64_t i, int64_t count, uint32_t flip,
                                   int32_t* sums) {
  for (; i + Vectors * kLanes <= count; i += Vectors * kLanes) {
    Bits totals[Vectors] = {};
    for (int64_t t = 0; t < taps; ++t) {
      ORTCORE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t at = i + v * kLanes;
        totals[v] += multiply_pairs(Shorts(load_bytes(x[t] + first + at) ^ flip),
                                    Shorts(load_bits(weights + t * kStripWidth + at)));
      }
    }
    ORTCORE_UNROLL
    for (int v = 0; v < Vectors; ++v) store_bits(sums + i + v * kLanes, totals[v]);
  }
  return i;
}

void sum_taps(const uint8_t* const* x, const uint32_t* weights, int64_t taps, int64_t first,
              int64_t count, uint8_t flip, int32_t* sums) {
  int64_t i = sum_vectors<4>(x, weights, taps, first, 0, count, flip, sums);
  i = sum_vectors<1>(x, weights, taps, first, i, count, flip, sums);
  if (i < count) store_bits(sums + i, Bits{});
  for (; i < count; ++i) {
    uint32_t total = 0;
    for (int64_t t = 0; t < taps; ++t) {
      total += (x[t][first + i] ^ flip) * int16_t(weights[t * kStripWidth + i]);
    }
    sums[i] = total;
  }
}

}  // namespace

constinit const IntegerGemmKernels integer_gemm_kernels = {kPanelWidth, multiply_panel, finish,
                                                           copy_row, sum_taps};

}  // namespace ortcore::cpu::ORTCORE_ISA

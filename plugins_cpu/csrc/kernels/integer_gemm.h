// Exact 8-bit GEMM kernels, on the calling thread. math/integer_gemm.h calls them.
#pragma once

#include "kernels/elementwise.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// One value for each row or column; with a step of zero, the same for all.
template <typename T>
struct PerLine {
  const T* data = nullptr;
  int64_t step = 0;

  [[gnu::always_inline]] T at(int64_t index, T otherwise) const {
    return data ? data[index * step] : otherwise;
  }
  [[gnu::always_inline]] PerLine from(int64_t index) const { return {data + index * step, step}; }
};

enum class IntegerResult { Int32, Float32, Int8, UInt8 };

// A tensor with the type and layout of an 8-bit result, which is added to it as QLinearAdd would.
struct QuantizedAddend {
  const uint8_t* data = nullptr;
  float scale = 1, sum_scale = 1;
  int32_t zero = 0, sum_zero = 0;
};

// With sum = (a - a_zero) @ (b - b_zero) + integer_bias, which wraps, y is by its type:
//   int32    sum
//   float32  activation(sum * (alpha * a_scale * b_scale) + bias + residual)
//   8 bits   saturate(round(sum * (alpha * a_scale * b_scale / y_scale) + bias / y_scale) + y_zero)
struct IntegerGemm {
  int64_t rows = 0, columns = 0, depth = 0;
  const uint8_t* a = nullptr;  // Rows are read up to the next multiple of four.
  int64_t a_stride = 0;
  // A convolution reads its patches in place. Row r then starts at a + row_offsets[r], and each
  // quad, which is four consecutive steps of depth, lies quad_offsets[quad] bytes further.
  const int64_t *row_offsets = nullptr, *quad_offsets = nullptr;
  const int32_t* row_sums = nullptr;  // Needed only with `b_zero`.
  const void* b = nullptr;            // Packed, and signed.
  PerLine<int32_t> a_zero, b_zero, integer_bias;
  PerLine<float> a_scale, b_scale, bias;
  float alpha = 1, y_scale = 1;
  int32_t y_zero = 0;
  const float* residual = nullptr;  // Laid out as `y`, which it may be.
  QuantizedAddend addend;
  Unary activation;
  IntegerResult result = IntegerResult::Int32;
  void* y = nullptr;
  int64_t y_stride = 0;

  [[gnu::always_inline]] bool writes_bytes() const {
    return result == IntegerResult::Int8 || result == IntegerResult::UInt8;
  }
};

// Raw sums are accumulated this many columns at a time: whole panels, in every instruction set.
inline constexpr int64_t kStripWidth = 64;

// A panel holds this header, then each column's four bytes for each quad, and last the quads'
// indices as uint16, with the narrow quads first.
struct PanelHeader {
  int32_t column_sums[kStripWidth];
  alignas(64) int64_t narrow_quads;  // In a narrow quad, no pair of products overflows 16 bits.
};

inline constexpr int64_t kMostNumberedQuads = 1 << 16;

// The methods of simd/dot.h. `Mixed` uses the narrow one where a quad allows it, else the wide one.
enum class DotMethod { Wide, Narrow, Mixed, Fused };

struct Strip {
  int64_t top, rows, left, columns;
  int32_t* sums;               // `kStripWidth` to a row, aligned to 64 bytes.
  const int32_t* column_sums;  // Those of B, up to a whole vector past the last column.
};

// The first two kernels compute a strip's sums. If `Strip::sums` is null, they requantise each tile
// at once and write `gemm.y`. That needs a result of bytes, and one scale and zero point for A.
// `multiply_panel` must then have no `b_zero`, and `multiply_depthwise` no `addend`.
struct IntegerGemmKernels {
  int panel_width;

  // For a strip that is one panel wide or less. It prefetches the next panel.
  void (*multiply_panel)(DotMethod method, const IntegerGemm& gemm, const Strip& strip,
                         const PanelHeader* panel);
  // For depthwise filters, where column j of row r sums a[row_offsets[r] + quad_offsets[k] + j]
  // times b[k][j]. So there is an offset for each step of depth, and A is read up to the next
  // multiple of `kStripWidth` columns. It applies `b_zero` itself. The method is not `Mixed`.
  void (*multiply_depthwise)(DotMethod method, const IntegerGemm& gemm, const Strip& strip,
                             const PanelHeader* const* panels);
  // Applies the epilogue to raw sums, and stores them in their part of `gemm.y`.
  void (*finish)(const IntegerGemm& gemm, const Strip& strip);
  // Writes y[i] = x[i] ^ flip, unless `y` is null, and returns the sum of those values.
  int32_t (*copy_row)(const uint8_t* x, uint8_t flip, uint8_t* y, int64_t count);
};

ORTCORE_KERNEL_FAMILY(IntegerGemmKernels, integer_gemm_kernels)

}  // namespace ortcore::cpu

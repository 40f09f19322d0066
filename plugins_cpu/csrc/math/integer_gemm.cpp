#include "math/integer_gemm.h"

#include <algorithm>
#include <cstring>

#include "parallel/parallel_for.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ortcore::cpu {
namespace {

// A strip's sums then take about half of the smallest level 1 cache.
constexpr int64_t kMostRows = 72;
// Multiply-adds that take a microsecond or two.
constexpr int64_t kTaskWork = 1 << 17;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t panel_bytes(int64_t depth) {
  const int64_t values = divide_up(depth, 4) * (4 * integer_gemm_kernels().panel_width + 2);
  return sizeof(PanelHeader) + divide_up(values, alignof(PanelHeader)) * alignof(PanelHeader);
}

Isa find_set_with_fused_dot(Isa isa) {
  bool found = false;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  if (isa == Isa::Avx512) found = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx >> 11 & 1;
  if (isa == Isa::Avx2 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1) {
    found = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
  }
#elif defined(__aarch64__) && defined(__linux__)
  found = isa == Isa::Neon && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return found ? isa : Isa::Baseline;
}

// Found once, because a virtual machine takes microseconds to answer.
const Isa kFusedDotSets[] = {find_set_with_fused_dot(Isa::Avx512),
                             find_set_with_fused_dot(Isa::Avx2),
                             find_set_with_fused_dot(Isa::Neon)};

// Fills in the header and the order of the quads. A byte of A is at most 255, and 255 * 128 fits in
// 16 bits, so a pair of products can overflow only if its weights have the same sign, and their
// magnitudes add up to more than 128.
void describe_panel(PanelHeader& panel, int64_t quads, int64_t width) {
  const auto* values = reinterpret_cast<const int8_t*>(&panel + 1);
  auto* order =
      reinterpret_cast<uint16_t*>(reinterpret_cast<int8_t*>(&panel + 1) + quads * 4 * width);
  int64_t narrow = 0, wide = quads;
  for (int64_t quad = 0; quad < quads; ++quad, values += 4 * width) {
    int16_t low = 0, high = 0;
    for (int64_t j = 0; j < width; ++j) {
      const int16_t first = values[4 * j] + values[4 * j + 1];
      const int16_t second = values[4 * j + 2] + values[4 * j + 3];
      low = std::min(low, std::min(first, second));
      high = std::max(high, std::max(first, second));
      panel.column_sums[j] = uint32_t(panel.column_sums[j]) + first + second;
    }
    order[low >= -128 && high <= 128 ? narrow++ : --wide] = uint16_t(quad);
  }
  panel.narrow_quads = narrow;
}

// Trained weights are seldom large, so most quads are narrow even when they use all eight bits.
DotMethod unfused_method(const PanelHeader& panel, int64_t quads) {
  if (panel.narrow_quads == quads) return DotMethod::Narrow;
  const bool pays = quads <= kMostNumberedQuads && panel.narrow_quads >= quads / 4;
  return pays ? DotMethod::Mixed : DotMethod::Wide;
}

void multiply_strip(const IntegerGemm& gemm, int64_t top, int64_t rows, int64_t left,
                    bool fused_dot) {
  const IntegerGemmKernels& kernels = integer_gemm_kernels();
  const int64_t width = kernels.panel_width, nbytes = panel_bytes(gemm.depth);
  const int64_t columns = std::min(kStripWidth, gemm.columns - left);
  const int64_t quads = divide_up(gemm.depth, 4);
  alignas(64) int32_t sums[kMostRows * kStripWidth], column_sums[kStripWidth];
  const bool is_direct =
      gemm.writes_bytes() && !gemm.b_zero.data && !gemm.a_zero.step && !gemm.a_scale.step;
  const std::byte* next = static_cast<const std::byte*>(gemm.b) + left / width * nbytes;
  for (int64_t j = 0; j < columns; j += width, next += nbytes) {
    const auto* panel = reinterpret_cast<const PanelHeader*>(next);
    const DotMethod method = fused_dot ? DotMethod::Fused : unfused_method(*panel, quads);
    const Strip part = {top,
                        rows,
                        left + j,
                        std::min(width, columns - j),
                        is_direct ? nullptr : sums + j,
                        panel->column_sums};
    kernels.multiply_panel(method, gemm, part, panel);
    if (!is_direct) std::copy_n(panel->column_sums, width, column_sums + j);
  }
  if (!is_direct) kernels.finish(gemm, {top, rows, left, columns, sums, column_sums});
}

void multiply_depthwise_strip(const IntegerGemm& gemm, int64_t top, int64_t rows, int64_t left,
                              bool fused_dot) {
  const IntegerGemmKernels& kernels = integer_gemm_kernels();
  const int64_t width = kernels.panel_width, nbytes = panel_bytes(gemm.depth);
  const int64_t columns = std::min(kStripWidth, gemm.columns - left);
  alignas(64) int32_t sums[kMostRows * kStripWidth], column_sums[kStripWidth];
  const PanelHeader* panels[kStripWidth];
  DotMethod method = fused_dot ? DotMethod::Fused : DotMethod::Narrow;
  const std::byte* next = static_cast<const std::byte*>(gemm.b) + left / width * nbytes;
  for (int64_t n = 0; n * width < columns; ++n, next += nbytes) {
    panels[n] = reinterpret_cast<const PanelHeader*>(next);
    std::copy_n(panels[n]->column_sums, width, column_sums + n * width);
    if (!fused_dot && panels[n]->narrow_quads * 4 < gemm.depth) method = DotMethod::Wide;
  }
  const bool is_direct = gemm.writes_bytes() && !gemm.addend.data;
  const Strip strip = {top, rows, left, columns, is_direct ? nullptr : sums, column_sums};
  kernels.multiply_depthwise(method, gemm, strip, panels);
  if (!strip.sums) return;
  IntegerGemm rest = gemm;
  rest.b_zero = {};
  kernels.finish(rest, strip);
}

}  // namespace

bool has_fused_dot() {
  const Isa isa = active_isa();
  return isa != Isa::Baseline && std::ranges::count(kFusedDotSets, isa) > 0;
}

int64_t packed_integer_bytes(int64_t depth, int64_t columns) {
  return divide_up(columns, integer_gemm_kernels().panel_width) * panel_bytes(depth);
}

void pack_integers(const uint8_t* b, int64_t row_stride, int64_t column_stride, uint8_t flip,
                   int64_t depth, int64_t columns, void* packed, int threads) {
  const int64_t width = integer_gemm_kernels().panel_width, nbytes = panel_bytes(depth);
  const int64_t grain = divide_up(kTaskWork / 16, nbytes);
  parallel_for(threads, divide_up(columns, width), grain, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      uint8_t* bytes = static_cast<uint8_t*>(packed) + index * nbytes;
      std::memset(bytes, 0, nbytes);
      const int64_t count = std::min(width, columns - index * width);
      for (int64_t k = 0; k < depth; ++k) {
        const uint8_t* from = b + k * row_stride + index * width * column_stride;
        uint8_t* to = bytes + sizeof(PanelHeader) + k / 4 * 4 * width + k % 4;
        for (int64_t j = 0; j < count; ++j) to[4 * j] = from[j * column_stride] ^ flip;
      }
      describe_panel(*reinterpret_cast<PanelHeader*>(bytes), divide_up(depth, 4), width);
    }
  });
}

// Strips vary fastest, so a thread keeps to its own rows of A and Y while B streams past.
void multiply_integers(std::span<const IntegerGemm> gemms, int threads, bool fused_dot) {
  const auto strips_of = [](const IntegerGemm& p) { return divide_up(p.columns, kStripWidth); };
  const int64_t rows = gemms.front().rows;
  int64_t strips = 0;
  for (const IntegerGemm& gemm : gemms) strips += strips_of(gemm);
  if (rows == 0 || strips == 0) return;
  // Blocks of equal height balance the threads. Without the fused dot, only full tiles are fast.
  const int64_t unit = fused_dot ? 1 : 4;
  const int64_t height = divide_up(divide_up(rows, divide_up(rows, kMostRows)), unit) * unit;
  const int64_t grain = divide_up(kTaskWork / kStripWidth, height * (gemms.front().depth + 16));

  parallel_for(threads, divide_up(rows, height) * strips, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const IntegerGemm* gemm = gemms.data();
      int64_t strip = task % strips;
      while (strip >= strips_of(*gemm)) strip -= strips_of(*gemm++);
      const int64_t top = task / strips * height;
      multiply_strip(*gemm, top, std::min(height, rows - top), strip * kStripWidth, fused_dot);
    }
  });
}

void multiply_depthwise(const IntegerGemm& gemm, int threads, bool fused_dot) {
  const int64_t strips = divide_up(gemm.columns, kStripWidth);
  parallel_for(threads, divide_up(gemm.rows, kMostRows) * strips, 2,
               [&](int64_t task, int64_t end) {
                 for (; task < end; ++task) {
                   const int64_t top = task / strips * kMostRows;
                   multiply_depthwise_strip(gemm, top, std::min(kMostRows, gemm.rows - top),
                                            task % strips * kStripWidth, fused_dot);
                 }
               });
}

}  // namespace ortcore::cpu

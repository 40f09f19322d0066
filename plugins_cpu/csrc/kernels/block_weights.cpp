#include "kernels/block_weights.h"

#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

ORTCORE_INLINE Bits load_words(const uint32_t* words) {
  Bits v;
  __builtin_memcpy(&v, words, sizeof v);
  return v;
}

ORTCORE_INLINE Floats to_floats(Bits v) { return __builtin_convertvector(Integers(v), Floats); }

ORTCORE_INLINE Floats zeros_at(const BlockPanel& panel, int64_t at) {
  return panel.zeros ? load(panel.zeros + at) : splat(float(1 << (panel.bits - 1)));
}

// A value that is masked but not shifted is too large by a power of two, which one multiply-add
// undoes as it subtracts the zero point. Subtracting that once for a whole block would be faster,
// but then a weight of zero would cancel its input only up to rounding.
template <int Width>
void multiply_row_of(const BlockPanel& panel, const float* a, int64_t blocks, float* y) {
  constexpr int kGroup = Width == 8 ? 2 : 4;
  constexpr uint32_t kMask = (1 << Width) - 1;
  const uint32_t* words = panel.words;
  const int64_t words_per_block = panel.block_size * Width / 32;
  for (int v = 0; v < kTileVectors; ++v) store(y + v * kLanes, Floats{});
  for (int64_t block = 0; block < blocks; ++block) {
    Floats sums[2][kTileVectors] = {}, offsets[kTileVectors];
    ORTCORE_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      offsets[v] = -zeros_at(panel, block * kPanelWidth + v * kLanes);
    for (int64_t word = 0; word < words_per_block; ++word, words += kPanelWidth) {
      ORTCORE_UNROLL
      for (int line = 0; line < kPanelWidth; line += 16) __builtin_prefetch(words + line + 512);
      Bits codes[kTileVectors];
      ORTCORE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) codes[v] = load_words(words + v * kLanes);
      ORTCORE_UNROLL
      for (int k = 0; k < 32 / Width; ++k) {
        const int position = k % kGroup;
        const Floats element = splat(*a++);
        ORTCORE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          if (k > 0 && position == 0) codes[v] >>= kGroup * Width;
          const Floats value = to_floats(codes[v] & kMask << position * Width);
          const Floats unit = splat(1.0f / (1 << position * Width));
          add_product(sums[k % 2][v], element,
                      position ? multiply_add(value, unit, offsets[v]) : value + offsets[v]);
        }
      }
    }
    ORTCORE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const int64_t at = block * kPanelWidth + v * kLanes;
      const Floats sum = sums[0][v] + sums[1][v];
      store(y + v * kLanes, multiply_add(sum, load(panel.scales + at), load(y + v * kLanes)));
    }
  }
}

template <int Width>
void expand_of(const BlockPanel& panel, int64_t first, int64_t count, float* y) {
  constexpr int kPerWord = 32 / Width;
  for (int64_t k = 0; k < count; k += 16) {
    const int64_t block = (first + k) / panel.block_size;
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const Floats zeros = zeros_at(panel, block * kPanelWidth + column);
      const Floats scales = load(panel.scales + block * kPanelWidth + column);
      const uint32_t* words = panel.words + (first + k) / kPerWord * kPanelWidth + column;
      ORTCORE_UNROLL
      for (int i = 0; i < 16; ++i) {
        const Bits word = load_words(words + i / kPerWord * kPanelWidth);
        const Bits codes = word >> i % kPerWord * Width & ((1u << Width) - 1);
        store(y + (k + i) * kPanelWidth + column, (to_floats(codes) - zeros) * scales);
      }
    }
  }
}

void multiply_row(const BlockPanel& panel, const float* a, int64_t blocks, float* y) {
  const auto multiply = panel.bits == 2   ? multiply_row_of<2>
                        : panel.bits == 4 ? multiply_row_of<4>
                                          : multiply_row_of<8>;
  multiply(panel, a, blocks, y);
}

void expand(const BlockPanel& panel, int64_t first, int64_t count, float* y) {
  const auto write = panel.bits == 2 ? expand_of<2> : panel.bits == 4 ? expand_of<4> : expand_of<8>;
  write(panel, first, count, y);
}

}  // namespace

constinit const BlockWeightKernels block_weight_kernels = {multiply_row, expand};

}  // namespace ortcore::cpu::ORTCORE_ISA

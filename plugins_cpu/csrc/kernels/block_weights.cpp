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

// Turns the quantised values of a word into floats, less their zero points. Subtracting those once
// for a whole block would be faster, but then a weight of zero would cancel its input only up to
// rounding.
template <int Width, bool HasZeros>
struct Decoder {
  static constexpr uint32_t kMask = (1 << Width) - 1;
#if defined(ORTCORE_ISA_AVX512)
  static constexpr bool kByTable = Width <= 4;  // A permutation looks up the low four bits.
#else
  static constexpr bool kByTable = false;
#endif
  // How many values are taken from a word before it is shifted.
  static constexpr int kGroup = kByTable ? 1 : Width == 8 ? 2 : 4;

  ORTCORE_INLINE static Floats decode(Bits words, int position, Floats minus_zeros) {
#if defined(ORTCORE_ISA_AVX512)
    if constexpr (kByTable) {
      const Floats table =
          to_floats(Bits(lane_numbers()) & kMask) - (HasZeros ? 0.f : float(1 << (Width - 1)));
      const Floats value = _mm512_maskz_permutexvar_ps(0xffff, __m512i(words), table);
      return HasZeros ? value + minus_zeros : value;
    }
#endif
    // A value that is masked but not shifted is too large by a power of two.
    const Floats value = to_floats(words & kMask << position * Width);
    if (position == 0) return value + minus_zeros;
    return multiply_add(value, splat(1.0f / (1 << position * Width)), minus_zeros);
  }
};

template <int Width, bool HasZeros>
void multiply_row_of(const BlockPanel& panel, const float* a, int64_t blocks, float* y) {
  using Values = Decoder<Width, HasZeros>;
  constexpr int kGroup = Values::kGroup;
  const uint32_t* words = panel.words;
  const int64_t words_per_block = panel.block_size * Width / 32;
  for (int v = 0; v < kTileVectors; ++v) store(y + v * kLanes, Floats{});
  for (int64_t block = 0; block < blocks; ++block) {
    Floats sums[2][kTileVectors] = {}, minus_zeros[kTileVectors];
    ORTCORE_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      minus_zeros[v] = -zeros_at(panel, block * kPanelWidth + v * kLanes);
    for (int64_t word = 0; word < words_per_block; ++word, words += kPanelWidth) {
      ORTCORE_UNROLL
      for (int line = 0; line < kPanelWidth; line += 16) __builtin_prefetch(words + line + 512);
      Bits quantized[kTileVectors];
      ORTCORE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) quantized[v] = load_words(words + v * kLanes);
      ORTCORE_UNROLL
      for (int k = 0; k < 32 / Width; ++k) {
        const int position = k % kGroup;
        const Floats element = splat(*a++);
        ORTCORE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          if (k > 0 && position == 0) quantized[v] >>= kGroup * Width;
          add_product(sums[k % 2][v], element,
                      Values::decode(quantized[v], position, minus_zeros[v]));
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
        const Bits quantized = word >> i % kPerWord * Width & ((1u << Width) - 1);
        store(y + (k + i) * kPanelWidth + column, (to_floats(quantized) - zeros) * scales);
      }
    }
  }
}

void multiply_row(const BlockPanel& panel, const float* a, int64_t blocks, float* y) {
  const auto choose = [&]<bool HasZeros>() {
    return panel.bits == 2   ? multiply_row_of<2, HasZeros>
           : panel.bits == 4 ? multiply_row_of<4, HasZeros>
                             : multiply_row_of<8, HasZeros>;
  };
  const auto multiply = panel.zeros ? choose.operator()<true>() : choose.operator()<false>();
  multiply(panel, a, blocks, y);
}

void expand(const BlockPanel& panel, int64_t first, int64_t count, float* y) {
  const auto write = panel.bits == 2 ? expand_of<2> : panel.bits == 4 ? expand_of<4> : expand_of<8>;
  write(panel, first, count, y);
}

}  // namespace

constinit const BlockWeightKernels block_weight_kernels = {multiply_row, expand};

}  // namespace ortcore::cpu::ORTCORE_ISA

#include "kernels/block_weights.h"

#include "simd/block_panel.h"
#include "simd/loops.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// Returns the levels that the low four bits of each lane select.
ORTCORE_INLINE Floats look_up(const float* levels, Bits indices) {
#if defined(ORTCORE_ISA_AVX512)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(indices), load(levels));
#elif defined(ORTCORE_ISA_AVX2)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(levels), __m256i(indices)),
                          _mm256_permutevar8x32_ps(load(levels + 8), __m256i(indices)),
                          __m256(indices << 28));
#elif defined(ORTCORE_ISA_NEON)
  const Bits bytes = (indices & 15) * 0x04040404u + 0x03020100u;
  return Floats(
      vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(levels)), uint8x16_t(bytes)));
#else
  Floats values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = levels[indices[lane] & 15];
  return values;
#endif
}

// Turns the quantised values of a word into floats, less their zero points. Subtracting those once
// for a whole block would be faster, but then a weight of zero would cancel its input only up to
// rounding.
template <BlockFormat Format, bool HasZeros>
struct Decoder {
  static constexpr int kWidth = bits_of(Format), kPerWord = 32 / kWidth;
  static constexpr uint32_t kMask = (1 << kWidth) - 1;
  static constexpr float kMiddle = 1 << (kWidth - 1);
#if defined(ORTCORE_ISA_AVX512)
  static constexpr bool kByTable = kWidth <= 4;  // One permutation looks up the low four bits.
#else
  static constexpr bool kByTable = Format == BlockFormat::Lookup4;
#endif
  // How many values are taken from a word before it is shifted.
  static constexpr int kGroup = kByTable ? 1 : kWidth == 8 ? 2 : 4;

  ORTCORE_INLINE explicit Decoder(const BlockLayout& layout) {
    asm("" : "+r"(exponent_bits));  // Or GCC sets them again for each value, not for each shift.
    for (uint32_t i = 0; kByTable && i < 16; ++i) {
      levels[i] = Format == BlockFormat::Lookup4 ? layout.levels[i]
                                                 : (i & kMask) - (HasZeros ? 0 : kMiddle);
    }
  }

  // Returns value number `index` of each word.
  ORTCORE_INLINE Floats decode(Bits words, int index, Floats zeros) const {
    const int position = index % kGroup;
    words >>= (index - position) * kWidth;
    if constexpr (kByTable) {
      return HasZeros ? look_up(levels, words) - zeros : look_up(levels, words);
    }
    if constexpr (!HasZeros) {
      // One mask keeps the value, and gives it the exponent at which its lowest bit is worth one.
      const int exponent = 23 - position * kWidth;
      const uint32_t mask = kMask << position * kWidth | uint32_t(127 + exponent) << 23;
      return Floats((words | exponent_bits) & mask) - (float(1 << exponent) + kMiddle);
    }
    // A value that is masked but not shifted is too large by a power of two.
    const Floats value = to_floats(words & kMask << position * kWidth);
    if (position == 0) return value - zeros;
    return multiply_add(value, splat(1.0f / (1 << position * kWidth)), -zeros);
  }

  float levels[16];
  uint32_t exponent_bits = 0x7f800000;
};

template <BlockFormat Format, bool HasZeros>
void multiply_row(const BlockLayout& layout, const uint32_t* words, const float* a, int64_t blocks,
                  float* y) {
  constexpr int kChains = kRegisters / 8;  // Independent sums, which hide the latency.
  const Decoder<Format, HasZeros> decoder(layout);
  Floats totals[kBlockVectors] = {};
  for (int64_t block = 0; block < blocks; ++block) {
    const BlockHeader header(layout, words);
    words = header.weights;
    Floats sums[kChains][kBlockVectors] = {};
    for (const float* end = a + layout.block_size; a < end; words += kBlockWidth) {
      prefetch_ahead<kBlockWidth>(words);
      const Bits quantized[] = {load_words(words), load_words(words + kLanes)};
      ORTCORE_UNROLL
      for (int k = 0; k < decoder.kPerWord; ++k) {
        const Floats element = splat(*a++);
        ORTCORE_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          add_product(sums[k % kChains][v], element,
                      decoder.decode(quantized[v], k, header.zeros[v]));
        }
      }
    }
    ORTCORE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      ORTCORE_UNROLL
      for (int chain = 1; chain < kChains; ++chain) sums[0][v] += sums[chain][v];
      totals[v] = multiply_add(sums[0][v], header.scales[v], totals[v]);
    }
  }
  for (int v = 0; v < kBlockVectors; ++v) store(y + v * kLanes, totals[v]);
}

template <BlockFormat Format, bool HasZeros>
void expand(const BlockLayout& layout, const uint32_t* panel, int64_t first, int64_t count,
            float* y, int64_t y_stride) {
  const Decoder<Format, HasZeros> decoder(layout);
  const int64_t block_words = layout.column_bits() * kBlockWidth / 32;
  for (int64_t k = first, end = first + count; k < end;) {
    const BlockHeader header(layout, panel + k / layout.block_size * block_words);
    const int64_t skipped = k % layout.block_size;
    const uint32_t* words = header.weights + skipped / decoder.kPerWord * kBlockWidth;
    const int64_t stop = smaller(end, k - skipped + layout.block_size);
    for (; k < stop; k += decoder.kPerWord, words += kBlockWidth) {
      prefetch_ahead<kBlockWidth>(words);
      const Bits quantized[] = {load_words(words), load_words(words + kLanes)};
      ORTCORE_UNROLL
      for (int i = 0; i < decoder.kPerWord; ++i, y += y_stride) {
        ORTCORE_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          store(y + v * kLanes,
                decoder.decode(quantized[v], i, header.zeros[v]) * header.scales[v]);
        }
      }
    }
  }
}

template <BlockFormat Format>
constexpr BlockWeightKernels::Format kKernelsOf = {
    [](const BlockLayout& layout, auto... rest) {
      (layout.zero_bits ? multiply_row<Format, true> : multiply_row<Format, false>)(layout,
                                                                                    rest...);
    },
    [](const BlockLayout& layout, auto... rest) {
      (layout.zero_bits ? expand<Format, true> : expand<Format, false>)(layout, rest...);
    }};

// y = sums + bias + addend, for one vector's worth of columns in every row.
template <bool IsWhole>
ORTCORE_INLINE void add_columns(const BlockTile tile, const Epilogue epilogue, int64_t left) {
  const int64_t count = tile.columns - left;
  const auto read = [=](const float* x) { return IsWhole ? load(x) : load_first(x, count); };
  const Floats bias = epilogue.bias ? read(epilogue.bias + left) : Floats{};
  for (int64_t row = 0; row < tile.rows; ++row) {
    Floats v = load(tile.sums + row * tile.width + left);
    if (epilogue.bias) v += bias;
    if (epilogue.addend) v += read(epilogue.addend + row * epilogue.addend_stride + left);
    float* y = tile.y + row * tile.y_stride + left;
    IsWhole ? store(y, v) : store_first(y, v, count);
  }
}

ORTCORE_INLINE void add_and_store(const BlockTile& tile, const Epilogue& epilogue) {
  int64_t left = 0;
  for (; left + kLanes <= tile.columns; left += kLanes) add_columns<true>(tile, epilogue, left);
  if (left < tile.columns) add_columns<false>(tile, epilogue, left);
}

void finish(const BlockTile& tile, const Epilogue& epilogue, const float* factors) {
  const bool activates = epilogue.activation.kind != UnaryKind::Identity;
  if (tile.y && !activates && !factors) return add_and_store(tile, epilogue);
  float* const sums = tile.sums;
  const int64_t size = tile.rows * tile.width;
  if (epilogue.bias || epilogue.addend) {
    add_and_store({sums, tile.rows, tile.columns, tile.width, sums, tile.width}, epilogue);
  }
  if (activates) elementwise_kernels.unary(epilogue.activation, sums, sums, size);
  if (factors) transform(sums, size, [](Floats a, Floats b) { return a * b; }, sums, factors);
  if (tile.y) add_and_store(tile, {});
}

}  // namespace

constinit const BlockWeightKernels block_weight_kernels = {
    kBlockWidth,
    {kKernelsOf<BlockFormat::Int2>, kKernelsOf<BlockFormat::Int4>, kKernelsOf<BlockFormat::Int8>,
     kKernelsOf<BlockFormat::Lookup4>},
    finish};

}  // namespace ortcore::cpu::ORTCORE_ISA

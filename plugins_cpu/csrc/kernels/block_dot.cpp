#include "kernels/block_dot.h"

#include "simd/block_panel.h"
#include "simd/dot.h"
#include "simd/rounding.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

constexpr int kGroupSize = ActivationGroup::kSize, kGroupVectors = kGroupSize / kLanes;
// With 32 registers, a tile's integer and float sums all stay in them.
constexpr int kRows = kRegisters == 32 ? 6 : 4;

// Arm's instruction takes both operands as signed, so there 8-bit weights have 128 subtracted.
template <int Width>
constexpr bool kSignedWeights = Width == 8 && FusedDot::kOffset != 0;

// Shifting and masking a word gives a quad: four of its weights, one in each byte. Those are not
// neighbours in depth, so the activations are reordered to match, which is done only once.
template <int Width>
ORTCORE_INLINE Bits unpack_quad(Bits words, int quad) {
  if constexpr (Width == 8) return kSignedWeights<Width> ? words ^ 0x80808080u : words;
  return words >> quad * Width & 0x01010101u * ((1u << Width) - 1);
}

// Returns vector number `index` of a group, in the order of the quads.
template <int Width>
ORTCORE_INLINE Floats load_in_quad_order(const float* group, int index) {
  constexpr int kPerWord = 32 / Width, kQuads = 8 / Width;
  const Integers position = lane_numbers() + index * kLanes, in_word = position & (kPerWord - 1);
  const Integers source = position - in_word + (in_word & 3) * kQuads + (in_word >> 2);
  if constexpr (kPerWord <= kLanes) {
    const Floats v = load(group + index * kLanes);
    return shuffle(v, v, source & (kLanes - 1));
  } else if constexpr (kPerWord == 2 * kLanes) {
    const float* pair = group + index / 2 * kPerWord;
    return shuffle(load(pair), load(pair + kLanes), source & (kPerWord - 1));
  } else {
    Floats v;
    for (int lane = 0; lane < kLanes; ++lane) v[lane] = group[source[lane]];
    return v;
  }
}

// Reduces each of kLanes vectors to one lane of the result, and overwrites them. That takes far
// fewer shuffles than reducing them one at a time.
template <typename Combine>
ORTCORE_INLINE Integers reduce_each(Integers (&vectors)[kLanes], Combine combine) {
  const Integers even = 2 * lane_numbers();
  ORTCORE_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    ORTCORE_UNROLL
    for (int i = 0; i < count; ++i) {
      const Floats a = Floats(vectors[2 * i]), b = Floats(vectors[2 * i + 1]);
      vectors[i] = combine(Integers(shuffle(a, b, even)), Integers(shuffle(a, b, even + 1)));
    }
  }
  return vectors[0];
}

// Quantises up to kLanes groups, whose activations start at `sources`.
template <int Width>
ORTCORE_INLINE void quantize_groups(const float* const* sources, int count,
                                    ActivationGroup* groups) {
  // Compared as integers, magnitudes keep their order, and a NaN is the largest.
  const auto greater = [](Integers a, Integers b) { return a > b ? a : b; };
  Integers partial[kLanes];
  ORTCORE_UNROLL
  for (int g = 0; g < kLanes; ++g) {
    const float* x = sources[g < count ? g : 0];
    partial[g] = Integers(absolute(load(x)));
    ORTCORE_UNROLL
    for (int v = 1; v < kGroupVectors; ++v) {
      partial[g] = greater(partial[g], Integers(absolute(load(x + v * kLanes))));
    }
  }
  const Floats largest = Floats(reduce_each(partial, greater));
  const Floats inverses = 127 / at_least(largest, splat(0x1p-120f));   // These stay finite.
  const Floats scales = largest * (1.0f / 127) + (largest - largest);  // An infinity becomes NaN.
  // Adding this rounds to an integer, which is left in the low bits. Nothing needs to be clamped.
  const Floats shifter = splat(0x1.8p23f);
  for (int g = 0; g < count; ++g) {
    const float* x = sources[g];
    const Floats inverse = splat(inverses[g]);
    Bits sums = {};
    ORTCORE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      const Bits shifted = Bits(multiply_add(load_in_quad_order<Width>(x, v), inverse, shifter));
      store_bytes(reinterpret_cast<uint8_t*>(groups[g].values) + v * kLanes, Integers(shifted),
                  kLanes);
      sums += shifted;
    }
    partial[g] = Integers(sums);
  }
  const auto add = [](Integers a, Integers b) { return Integers(Bits(a) + Bits(b)); };
  const Bits sums = Bits(reduce_each(partial, add)) - Bits(shifter) * kGroupSize;
  const Floats float_sums = to_floats(sums);
  const Integers starts = kSignedWeights<Width> ? Integers{} : Integers(-(sums << (Width - 1)));
  for (int g = 0; g < count; ++g) {
    groups[g].scale = scales[g];
    groups[g].sum = float_sums[g];
    groups[g].start = starts[g];
  }
}

template <int Width>
void quantize(const float* a, int64_t rows, int64_t depth, ActivationGroup* tile) {
  float padded[kRows][kGroupSize];  // For a last group that is not whole.
  const float* sources[kLanes];
  int count = 0;
  for (int64_t k = 0; k < depth; k += kGroupSize) {
    for (int64_t row = 0; row < rows; ++row) {
      const float* x = a + row * depth + k;
      if (k + kGroupSize > depth) {
        for (int i = 0; i < kGroupSize; ++i) padded[row][i] = k + i < depth ? x[i] : 0;
        x = padded[row];
      }
      sources[count++] = x;
      if (count == kLanes || (k + kGroupSize >= depth && row + 1 == rows)) {
        quantize_groups<Width>(sources, count, tile);
        tile += count;
        count = 0;
      }
    }
  }
}

// The two ways to take the dot product of one group. Both are exact, so they give the same result.
struct FusedGroupDot {
  ORTCORE_INLINE static Bits begin(int32_t start) { return Bits(start - Integers{}); }
  ORTCORE_INLINE static void add(Bits& sum, Bits weights, Bits a) {
    FusedDot::add(sum, weights, a);
  }
  ORTCORE_INLINE static Bits end(Bits sum, int32_t) { return sum; }
};

#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
// Sums a whole group in 16 bits, and widens once. Each half of a lane gets 16 terms, and
// 16 * 15 * 127 is less than 2^15, so weights of up to four bits cannot overflow it.
struct NarrowGroupDot {
  ORTCORE_INLINE static Bits begin(int32_t) { return Bits{}; }
  ORTCORE_INLINE static void add(Bits& sum, Bits weights, Bits a) {
    Bits v = sum, pairs;
    // In assembly, or GCC computes every term first and spills them.
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                 : "+v"(v), "=&v"(pairs)
                 : "v"(weights), "v"(a));
    sum = v;
  }
  ORTCORE_INLINE static Bits end(Bits sum, int32_t start) {
    return multiply_pairs(Shorts(sum), Shorts{} + 1) + uint32_t(start);
  }
};
#endif

template <typename Dot, int Width, int Rows>
ORTCORE_INLINE void dot_group(const uint32_t* words, const ActivationGroup* a,
                              Bits (&sums)[Rows][kBlockVectors]) {
  constexpr int kQuads = 8 / Width;
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Dot::begin(a[r].start);
  ORTCORE_UNROLL
  for (int word = 0; word < Width; ++word, words += kBlockWidth) {
    const Bits packed[] = {load_words(words), load_words(words + kLanes)};
    ORTCORE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Bits weights[] = {unpack_quad<Width>(packed[0], quad),
                              unpack_quad<Width>(packed[1], quad)};
      ORTCORE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        uint32_t four;
        __builtin_memcpy(&four, a[r].values + 4 * (word * kQuads + quad), 4);
        ORTCORE_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) Dot::add(sums[r][v], weights[v], four - Bits{});
      }
    }
  }
}

// Each lane is a column, so no sum is ever added across lanes, and rows never mix.
template <typename Dot, int Width, bool HasZeros, int Rows>
void multiply_tile(const BlockLayout& given, const uint32_t* words, const ActivationGroup* a,
                   int64_t groups, float* y) {
  constexpr int kGroupWords = Width * kBlockWidth;
  const BlockLayout layout = {.scale_bits = given.scale_bits,
                              .zero_bits = HasZeros ? given.zero_bits : 0};
  const int64_t groups_per_block = given.block_size / kGroupSize;
  Floats totals[Rows][kBlockVectors] = {};
  while (groups > 0) {
    const BlockHeader header(layout, words);
    words = header.weights;
    int64_t count = smaller(groups, groups_per_block);
    groups -= count;
    do {
      prefetch_ahead<kGroupWords>(words);
      Bits sums[Rows][kBlockVectors];
      dot_group<Dot, Width>(words, a, sums);
      ORTCORE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        ORTCORE_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          Floats sum = to_floats(Dot::end(sums[r][v], a[r].start));
          if constexpr (HasZeros) {
            // With integer zero points, every term is an integer below 2^24, so this is exact.
            sum = multiply_add(float(1 << (Width - 1)) - header.zeros[v], splat(a[r].sum), sum);
          }
          add_product(totals[r][v], sum, header.scales[v] * a[r].scale);
        }
      }
      words += kGroupWords;
      a += Rows;
    } while (--count > 0);
  }
  ORTCORE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ORTCORE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) store(y + r * kBlockWidth + v * kLanes, totals[r][v]);
  }
}

template <typename Dot, int Width>
void multiply(const BlockLayout& layout, const uint32_t* panel, const ActivationGroup* a,
              int64_t rows, int64_t groups, float* sums) {
  for (int64_t top = 0; top < rows; top += kRows) {
    with_constant<kRows>(smaller(kRows, rows - top), [&]<int Rows>() {
      const auto kernel = layout.zero_bits ? multiply_tile<Dot, Width, true, Rows>
                                           : multiply_tile<Dot, Width, false, Rows>;
      kernel(layout, panel, a + top * groups, groups, sums + top * kBlockWidth);
    });
  }
}

template <int Width>
constexpr BlockDotKernels::Format kernels_of() {
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  if constexpr (Width <= 4) {
    return {quantize<Width>, multiply<FusedGroupDot, Width>, multiply<NarrowGroupDot, Width>};
  }
#endif
#if defined(ORTCORE_ISA_BASELINE) || defined(ORTCORE_ISA_EMULATED512)
  return {quantize<Width>, nullptr, nullptr};
#else
  return {quantize<Width>, multiply<FusedGroupDot, Width>, nullptr};
#endif
}

}  // namespace

constinit const BlockDotKernels block_dot_kernels = {
    kRows, {kernels_of<2>(), kernels_of<4>(), kernels_of<8>(), {}}};

}  // namespace ortcore::cpu::ORTCORE_ISA

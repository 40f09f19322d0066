// Everything is held transposed, one query per lane. So K and V are the left operands of the two
// matmuls and are read in place, only the few queries are packed, and softmax never crosses lanes.
// Keys come in blocks, with the running maximum and sum of Milakov and Gimelshein's online softmax.
#include "kernels/attention.h"

#include "kernels/gemm.h"
#include "kernels/packing.h"
#include "simd/functions.h"
#include "simd/loops.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// A block's scores stay in the level 1 cache, and are a whole number of tiles.
constexpr int64_t kKeyBlock = (kPanelWidth <= 16 ? 22 : 16) * kTileRows;

// A column of vectors, one vector wide, in a matrix whose rows have kPanelWidth floats.
struct Lanes {
  float* data;
  int64_t rows;

  template <typename Function>
  ORTCORE_INLINE void update(Function function) const {
    for (int64_t i = 0; i < rows; ++i) {
      store(data + i * kPanelWidth, function(load(data + i * kPanelWidth), i));
    }
  }

  // Combines term(row, its address) over the rows, which come as bundles while there are enough.
  // With AVX-512, bundles make attention over heads of depth 32 faster by 3 to 5%.
  template <typename Combine, typename Term>
  ORTCORE_INLINE Floats fold(Floats result, Combine combine, Term term) const {
    float *row = data, *const end = data + rows * kPanelWidth;
    for (; end - row >= Bundle::kVectors * kPanelWidth; row += Bundle::kVectors * kPanelWidth) {
      const auto [a, b, c, d, e, f] = term(load_bundle(row, kPanelWidth), row).vectors;
      result = combine(combine(result, combine(a, b)), combine(combine(c, d), combine(e, f)));
    }
    for (; row < end; row += kPanelWidth) result = combine(result, term(load(row), row));
    return result;
  }

  ORTCORE_INLINE static void write(float* row, Floats v) { store(row, v); }
  ORTCORE_INLINE static void write(float* row, Bundle v) { store(row, v, kPanelWidth); }
};

struct RunningSoftmax {
  Floats peak = splat(-kInfinity);
  Floats total = {};

  // Turns scores into weights, and returns the factor that earlier weights must now be scaled by.
  ORTCORE_INLINE Floats advance(Lanes scores) {
    const Floats old_peak = peak;
    const auto higher = [](Floats a, Floats b) { return at_least(a, b); };
    peak = scores.fold(peak, higher, [](auto score, float*) { return score; });
    // While every key so far is masked, the weights are zeros and not NaNs.
    const Floats shift = peak == -kInfinity ? Floats{} : peak;
    const auto add = [](Floats a, Floats b) { return a + b; };
    const Floats sum = scores.fold(Floats{}, add, [=](auto score, float* place) {
      const auto weight = exp_of_nonpositive(each([=](Floats v) { return v - shift; }, score));
      Lanes::write(place, weight);
      return weight;
    });
    const Floats correction = exp_of_nonpositive(old_peak - shift);
    total = multiply_add(total, correction, sum);
    return correction;
  }
};

// Applies the causal mask: lane 0 sees the first `seen` rows, and each further lane one more.
ORTCORE_INLINE void hide_future(Lanes scores, int64_t seen) {
  if (seen >= scores.rows) return;
  const Integers limit = lane_numbers() + static_cast<int32_t>(larger(seen, -kLanes));
  scores.update([=](Floats score, int64_t key) {
    return static_cast<int32_t>(key) < limit ? score : splat(-kInfinity);
  });
}

// Whether a row of a mask changes any of its first `count` scores. Most hide no key of a block.
ORTCORE_INLINE bool has_effect(Matrix mask, int64_t count) {
  if (!mask.data) return false;
  if (mask.column_stride != 1) return true;
  const auto size = [](Floats v) { return absolute(v); };
  return sum_over(mask.data, count, size) != 0;
}

// c = a @ b + addend, where all but `a` have rows of kPanelWidth.
void multiply(int64_t rows, int64_t columns, int64_t depth, Matrix a, const float* b, float* c,
              bool accumulate) {
  const Epilogue epilogue = {1, nullptr, accumulate ? c : nullptr, kPanelWidth};
  gemm_kernels.multiply_panel({rows, columns, depth, a, {b, kPanelWidth}, c, kPanelWidth, epilogue},
                              nullptr, 0);
}

ORTCORE_INLINE void write_means(const Head& head, int64_t keys, Floats total, Lanes sums) {
  const Floats share = 1 / total;
  sums.update([=](Floats v, int64_t) { return v * share; });
  if (!head.zero_nan || sum_of_lanes(share) < kInfinity) return;
  sums.update([&](Floats v, int64_t column) {
    float weightless = 0;  // Still NaN if V has a NaN or an infinity.
    for (int64_t key = 0; key < keys; ++key) weightless += 0 * *head.v.from(key, column).data;
    return total > 0 ? v : splat(weightless);
  });
}

// The rows of one head lie too far apart for the hardware prefetcher.
ORTCORE_INLINE void prefetch_rows(Matrix matrix, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kCacheLine / sizeof(float)) {
      __builtin_prefetch(matrix.from(i, j).data, 0, 2);
    }
  }
}

int64_t scratch_size(int64_t depth, int64_t value_depth) {
  return (depth + kKeyBlock + value_depth) * kPanelWidth;
}

[[gnu::flatten]] void attend(const Head& head, float* scratch) {
  float* const queries = scratch;
  float* const scores = queries + head.depth * kPanelWidth;
  float* const sums = scores + kKeyBlock * kPanelWidth;
  const int64_t width = (head.queries + kLanes - 1) / kLanes * kLanes;
  const int64_t keys = head.causal ? smaller(head.keys, head.past + head.queries) : head.keys;
  const bool mask_per_query = head.mask.data && head.mask.row_stride != 0;

  packing_kernels.pack(head.q.transposed(), head.depth, head.queries, queries);
  const float scale = head.scale;
  transform(queries, head.depth * kPanelWidth, [=](Floats v) { return v * scale; }, queries);
  if (keys <= 0) __builtin_memset(sums, 0, head.value_depth * kPanelWidth * sizeof(float));

  RunningSoftmax softmax[kTileVectors];
  for (int64_t first = 0; first < keys; first += kKeyBlock) {
    const int64_t count = smaller(kKeyBlock, keys - first);
    const Matrix mask = head.mask.data ? head.mask.from(0, first) : head.mask;
    if (mask_per_query) packing_kernels.pack(mask.transposed(), count, head.queries, scores);
    multiply(count, width, head.depth, head.k.from(first, 0), queries, scores, mask_per_query);
    if (first == 0) {
      prefetch_rows({head.output, head.output_stride}, head.queries, head.value_depth);
      prefetch_rows(head.q.from(head.queries, 0), head.queries, head.depth);  // Probably read next.
    }
    const bool mask_per_key = !mask_per_query && has_effect(mask, count);
    for (int64_t j = 0; j < width; j += kLanes) {
      const Lanes block = {scores + j, count};
      if (head.causal) hide_future(block, head.past + j + 1 - first);
      if (mask_per_key) {
        block.update([=](Floats score, int64_t key) { return score + *mask.from(0, key).data; });
      }
      const Floats correction = softmax[j / kLanes].advance(block);
      if (first == 0) continue;
      Lanes{sums + j, head.value_depth}.update([=](Floats v, int64_t) { return v * correction; });
    }
    multiply(head.value_depth, width, count, head.v.from(first, 0).transposed(), scores, sums,
             first != 0);
  }

  for (int64_t j = 0; j < width; j += kLanes) {
    write_means(head, keys, softmax[j / kLanes].total, {sums + j, head.value_depth});
  }
  packing_kernels.copy({sums, 1, kPanelWidth}, head.queries, head.value_depth, head.output,
                       head.output_stride);
}

}  // namespace

constinit const AttentionKernels attention_kernels = {kPanelWidth, scratch_size, attend};

}  // namespace ortcore::cpu::ORTCORE_ISA

// Decoding is bound by reading the cache. So each vector of K and V is loaded once for several
// queries, and widened only in registers. A chunk's keys, its values and the next chunk's keys are
// prefetched as one stream, which doubles the speed that the hardware's prefetcher gives alone.
#include "kernels/kv_cache.h"

#include "kernels/elementwise.h"
#include "simd/float16.h"
#include "simd/functions.h"
#include "simd/loops.h"
#include "simd/rounding.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

using enum CacheFormat;

// Both matmuls keep four vectors of sums for each query.
constexpr int kSumVectors = 4;
constexpr int kMaxQueries = kRegisters == 32 ? 4 : 3;
// Enough to cover the memory's latency, and little enough for the level 1 cache.
constexpr int64_t kPrefetchNbytes = 8 << 10;
// The columns of this many values are all summed before the next values are read.
constexpr int64_t kValueBlock = 32;

template <typename Function>
ORTCORE_INLINE void with_format(CacheFormat format, Function function) {
  with_constant<4>(static_cast<int>(format) + 1,
                   [&]<int N>() { function.template operator()<CacheFormat(N - 1)>(); });
}

template <typename T>
ORTCORE_INLINE T read(const std::byte* bytes) {
  T value;
  __builtin_memcpy(&value, bytes, sizeof value);
  return value;
}

ORTCORE_INLINE Integers load_int8(const std::byte* bytes) {
#if defined(ORTCORE_ISA_AVX512)
  return Integers(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(bytes)));
#elif defined(ORTCORE_ISA_AVX2)
  return Integers(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(bytes))));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(bytes), Integers);
#endif
}

ORTCORE_INLINE Integers load_int4(const std::byte* bytes) {
  int32_t words[2] = {};
  __builtin_memcpy(words, bytes, kLanes / 2);
  const Integers word = lane_numbers() < 8 ? Integers{} + words[0] : Integers{} + words[1];
  return (word >> 4 * (lane_numbers() & 7) & 15) - 8;
}

// Loads the elements of a row from `column` on, without their scales.
template <CacheFormat Format>
ORTCORE_INLINE Floats load_at(const std::byte* row, int64_t column) {
  const std::byte* bytes = row + nbytes_of(Format, kLanes) * (uint64_t(column) / kLanes);
  if constexpr (Format == Float32) return load(reinterpret_cast<const float*>(bytes));
  if constexpr (Format == Float16) return widen(read<Halves>(bytes));
  if constexpr (Format == Int8) return __builtin_convertvector(load_int8(bytes), Floats);
  if constexpr (Format == Int4) return __builtin_convertvector(load_int4(bytes), Floats);
}

// The same, but reads nothing past the row's `depth` elements. The other lanes are finite.
template <CacheFormat Format>
ORTCORE_INLINE Floats load_within(const std::byte* row, int64_t column, int64_t depth) {
  if (column + kLanes <= depth) return load_at<Format>(row, column);
  row += nbytes_of(Format, column);
  if (Format == Float32) return load_first(reinterpret_cast<const float*>(row), depth - column);
  std::byte padded[sizeof(Floats)] = {};
  __builtin_memcpy(padded, row, nbytes_of(Format, depth - column));
  return load_at<Format>(padded, 0);
}

ORTCORE_INLINE void prefetch(const std::byte* bytes, int64_t nbytes) {
  for (int64_t i = 0; i < nbytes; i += kCacheLine) __builtin_prefetch(bytes + i);
}

ORTCORE_INLINE int64_t rows_ahead(const KeyChunk& chunk) {
  return smaller(kPrefetchNbytes / (nbytes_of(chunk.k.format, chunk.depth) + 1) + 1, chunk.keys);
}

// Adds neighbouring lanes. The sums from `a` fill the first half, and those from `b` the second.
ORTCORE_INLINE Floats add_pairs(Floats a, Floats b) {
  return shuffle(a, b, 2 * lane_numbers()) + shuffle(a, b, 2 * lane_numbers() + 1);
}

// Computes the dot products of kLanes keys at a time, so that no sum ends alone in a vector.
template <CacheFormat Format, int Queries>
ORTCORE_INLINE void compute_scores(const KeyChunk& chunk, Matrix q, float* scores) {
  constexpr int kParts = kLanes / kSumVectors;
  const CacheRows k = chunk.k, v = chunk.v;
  const int64_t depth = chunk.depth, last = chunk.keys - 1;
  const int64_t row_nbytes = nbytes_of(Format, depth), ahead = rows_ahead(chunk);
  for (int64_t first = 0; first <= last; first += kLanes) {
    Floats parts[Queries][kParts];
    ORTCORE_DO_NOT_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const std::byte* rows[kSumVectors];
      ORTCORE_UNROLL
      for (int j = 0; j < kSumVectors; ++j) {
        const int64_t key = smaller(first + part * kSumVectors + j, last);
        rows[j] = k.row(key);
        prefetch(key + ahead <= last ? k.row(key + ahead) : v.row(key + ahead - last - 1),
                 row_nbytes);
      }
      Tile<Queries, kSumVectors> tile;
      const auto accumulate = [&](int64_t column, auto load_key) __attribute__((always_inline)) {
        ORTCORE_UNROLL
        for (int j = 0; j < kSumVectors; ++j) {
          const Floats key = load_key(rows[j]);
          ORTCORE_UNROLL
          for (int i = 0; i < Queries; ++i) {
            tile.sums[i][j] = multiply_add(load(q.from(i, column).data), key, tile.sums[i][j]);
          }
        }
      };
      int64_t column = 0;
      for (; column + kLanes <= depth; column += kLanes) {
        accumulate(column, [=](const std::byte* row) { return load_at<Format>(row, column); });
      }
      if (column < depth) {
        Floats tails[kSumVectors];
        for (int j = 0; j < kSumVectors; ++j)
          tails[j] = load_within<Format>(rows[j], column, depth);
        accumulate(column, [&, j = 0](const std::byte*) mutable { return tails[j++]; });
      }
      ORTCORE_UNROLL
      for (int i = 0; i < Queries; ++i) {
        const auto [a, b, c, d] = tile.sums[i];
        parts[i][part] = add_pairs(add_pairs(a, b), add_pairs(c, d));
      }
    }
    for (int i = 0; i < Queries; ++i) {
      for (int count = kParts / 2; count > 0; count /= 2) {
        for (int j = 0; j < count; ++j)
          parts[i][j] = add_pairs(parts[i][2 * j], parts[i][2 * j + 1]);
      }
      store(scores + i * kMaxChunkKeys + first, parts[i][0]);
    }
  }
}

// Turns one query's scores into weights, and writes their peak and total to `result`.
[[gnu::noinline]] void weigh(float* scores, int64_t keys, float softcap, const float* mask,
                             float* result) {
  if (softcap > 0) {
    transform(scores, keys, [=](Floats v) { return v / softcap; }, scores);
    elementwise_kernels.unary({UnaryKind::Tanh}, scores, scores, keys);
    transform(scores, keys, [=](Floats v) { return v * softcap; }, scores);
  }
  if (mask) transform(scores, keys, [](Floats a, Floats b) { return a + b; }, scores, mask);
  const float peak = max_over(scores, keys), shift = peak == -kInfinity ? 0 : peak;
  Floats total = {};
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Floats weights =
        keep_first(exp_of_nonpositive(load(scores + key) - shift), keys - key, 0);
    store(scores + key, weights);
    total += weights;
  }
  result[kPeak] = peak;
  result[kTotalWeight] = sum_of_lanes(total);
}

// Adds a block of values, from row `first`, to `Vectors` vectors of sums. Only a single vector may
// cross the end of the row.
template <CacheFormat Format, int Queries, int Vectors>
ORTCORE_INLINE void add_values(const KeyChunk& chunk, const float* weights, int64_t first,
                               int64_t column, int64_t ahead, float* results) {
  const CacheRows v = chunk.v;
  const int64_t depth = chunk.value_depth, keys = chunk.keys, offset = nbytes_of(Format, column);
  const int64_t lanes = Vectors > 1 ? kLanes : smaller(kLanes, depth - column);
  float* const sums = results + kSums + column;
  Tile<Queries, Vectors> tile;
  if (first) {
    tile.for_each([&](Floats& sum, int i, int j) {
      sum = load_first(sums + i * (kSums + depth) + j, lanes);
    });
  }
  for (int64_t key = first; key < smaller(first + kValueBlock, keys); ++key) {
    const int64_t later = key + ahead;
    prefetch(
        (later < keys ? v.row(later) : chunk.next_keys + (later - keys) * chunk.k.stride) + offset,
        nbytes_of(Format, Vectors * kLanes));
    const std::byte* row = v.row(key);
    tile.for_each([&](Floats& sum, int i, int j) __attribute__((always_inline)) {
      const Floats value =
          Vectors > 1 ? load_at<Format>(row + offset, j) : load_within<Format>(row, column, depth);
      sum = multiply_add(splat(weights[i * kMaxChunkKeys + key]), value, sum);
    });
  }
  tile.for_each([&](Floats& sum, int i, int j) {
    float* to = sums + i * (kSums + depth) + j;
    lanes == kLanes ? store(to, sum) : store_first(to, sum, lanes);
  });
}

template <CacheFormat Format, int Queries>
[[gnu::noinline, gnu::flatten]] void attend_with(const KeyChunk& chunk, int64_t top) {
  alignas(Floats) float scores[Queries * kMaxChunkKeys];
  const int64_t depth = chunk.value_depth;
  float* results = chunk.results + top * (kSums + depth);
  compute_scores<Format, Queries>(chunk, {chunk.q.from(top, 0).data, chunk.q.row_stride}, scores);
  for (int i = 0; i < Queries; ++i) {
    const float* mask = chunk.mask.data ? chunk.mask.from(top + i, 0).data : nullptr;
    weigh(scores + i * kMaxChunkKeys, chunk.keys, chunk.softcap, mask,
          results + i * (kSums + depth));
  }
  const int64_t ahead = rows_ahead(chunk);
  for (int64_t first = 0; first < chunk.keys; first += kValueBlock) {
    int64_t column = 0;
    for (; column + kSumVectors * kLanes <= depth; column += kSumVectors * kLanes) {
      add_values<Format, Queries, kSumVectors>(chunk, scores, first, column, ahead, results);
    }
    for (; column < depth; column += kLanes) {
      add_values<Format, Queries, 1>(chunk, scores, first, column, ahead, results);
    }
  }
}

void attend(const KeyChunk& chunk) {
  const int64_t passes = (chunk.queries + kMaxQueries - 1) / kMaxQueries;
  const int64_t height = (chunk.queries + passes - 1) / passes;
  for (int64_t top = 0; top < chunk.queries; top += height) {
    with_format(chunk.k.format, [&]<CacheFormat Format>() {
      with_constant<kMaxQueries>(smaller(height, chunk.queries - top),
                                 [&]<int Queries>() { attend_with<Format, Queries>(chunk, top); });
    });
  }
}

void encode(const float* x, int64_t count, const float* scales, CacheFormat format,
            std::byte* row) {
  for (int64_t column = 0; column < count; column += kLanes) {
    const int64_t lanes = smaller(kLanes, count - column);
    const Floats values = load_first(x + column, lanes);
    auto* to = reinterpret_cast<uint8_t*>(row + nbytes_of(format, column));
    if (format == Float32) {
      store_first(reinterpret_cast<float*>(to), values, lanes);
    } else if (format == Float16) {
      const Halves halves = narrow(values);
      __builtin_memcpy(to, &halves, 2 * lanes);
    } else {
      const Floats scale = load_first(scales + column, lanes);
      const Floats steps = scale == 0 ? Floats{} : values / scale;
      if (format == Int8) {
        store_bytes(to, to_quantized(steps, 0, -128, 127), lanes);
        continue;
      }
      const Integers nibbles = to_quantized(steps, 8, 0, 15);
      for (int i = 0; i < lanes / 2; ++i) to[i] = uint8_t(nibbles[2 * i] | nibbles[2 * i + 1] << 4);
    }
  }
}

void decode(const std::byte* row, int64_t count, const float* scales, CacheFormat format,
            float* y) {
  with_format(format, [&]<CacheFormat Format>() {
    for (int64_t column = 0; column < count; column += kLanes) {
      const int64_t lanes = smaller(kLanes, count - column);
      const Floats values = load_within<Format>(row, column, count);
      store_first(y + column, scales ? values * load_first(scales + column, lanes) : values, lanes);
    }
  });
}

}  // namespace

constinit const KvCacheKernels kv_cache_kernels = {attend, encode, decode};

}  // namespace ortcore::cpu::ORTCORE_ISA

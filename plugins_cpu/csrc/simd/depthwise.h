// Lines of a depthwise convolution whose window is known at compile time.
#pragma once

#include "kernels/sliding.h"
#include "simd/activation.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {

// Enough independent sums to hide the latency of two multiply-add units.
inline constexpr int kPixels = 8;

// Adds the bias and the addend to a tile of sums, and clamps them. `at` is the tile's offset in the
// output, only its first `count` pixels exist, and `read` loads one vector.
template <int Pixels, int Vectors, typename Read>
ORTCORE_INLINE void apply_epilogue(Tile<Pixels, Vectors>& tile, const SlidingLine& line,
                                   const SplitActivation& activation, int64_t at, int64_t channel,
                                   int64_t count, Read read) {
  if (const float* bias = line.bias) {
    tile.for_each([&](Floats& sum, int, int j) { sum += read(bias + channel + j); });
  }
  if (const float* addend = line.addend) {
    tile.for_each([&](Floats& sum, int p, int j) {
      if (p < count) sum += read(addend + at + p * line.channels + j);
    });
  }
  if (line.activation.kind != activation.rest.kind) {
    tile.for_each([&](Floats& v, int, int) { v = clamp(v, activation.low, activation.high); });
  }
}

// Adds one line's share to adjacent pixels, loading each input once. `x` is the address of the
// tile's first column, of which only `columns` lie in the input.
template <int Taps, int Stride, bool Inside>
ORTCORE_INLINE void add_dense_taps(Tile<kPixels, 1>& tile, uintptr_t x, Interval columns,
                                   const float* weights, int64_t channels) {
  Floats weight[Taps];
  ORTCORE_UNROLL
  for (int tap = 0; tap < Taps; ++tap, weights += channels) {
    weight[tap] = load(weights);
    asm("" : "+r"(weights));
  }
  ORTCORE_UNROLL
  for (int i = 0; i < (kPixels - 1) * Stride + Taps; ++i, x += channels * sizeof(float)) {
    asm("" : "+r"(x));
    if (!Inside && i < Taps - 1 && i < columns.begin) continue;
    if (!Inside && i >= columns.end) return;
    const Floats value = load(reinterpret_cast<const float*>(x));
    ORTCORE_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      const int tap = i - p * Stride;
      if (tap >= 0 && tap < Taps) add_product(tile.sums[p][0], value, weight[tap]);
    }
  }
}

// Computes `count` pixels. Unless `Inside`, they may be fewer than a tile's, or reach the padding.
template <int Taps, int Stride, bool Inside>
[[gnu::noinline]] void convolve_dense_tile(const SlidingLine& line,
                                           const SplitActivation& activation, int64_t pixel,
                                           int64_t count) {
  const int64_t channels = line.channels, first = line.axis.source(pixel, 0);
  const Interval columns = {-first, line.axis.input - first};
  Prefetcher prefetcher = {
      line.upcoming + (pixel - line.pixels.begin) * Stride * channels * sizeof(float), kCacheLine};
  for (int64_t next = 0; next < channels; next += kLanes) {
    const int64_t channel = smaller(next, channels - kLanes), at = pixel * channels + channel;
    for (int i = 0; i < kPixels * Stride * int{sizeof(Floats)}; i += kCacheLine)
      prefetcher.advance();
    Tile<kPixels, 1> tile;
    for (int64_t s = 0; s < line.source_count; ++s) {
      const SourceLine& source = line.sources[s];
      const uintptr_t x = uintptr_t(source.x + channel) + first * channels * sizeof(float);
      add_dense_taps<Taps, Stride, Inside>(tile, x, columns, source.weights + channel, channels);
    }
    apply_epilogue(tile, line, activation, at, channel, Inside ? kPixels : count,
                   [](const float* x) { return load(x); });
    tile.for_each([=, y = line.y + at](Floats& sum, int p, int) {
      if (Inside || p < count) store(y + p * channels, sum);
    });
  }
}

// Needs at least one vector of channels, no dilation, and less leading padding than there are taps.
template <int Taps, int Stride>
void convolve_dense(const SlidingLine& line) {
  const SplitActivation activation(line.activation);
  for (int64_t pixel = line.pixels.begin; pixel < line.pixels.end; pixel += kPixels) {
    const int64_t count = smaller(kPixels, line.pixels.end - pixel);
    const bool inside = count == kPixels && line.axis.source(pixel, 0) >= 0 &&
                        line.axis.source(pixel + kPixels - 1, Taps - 1) < line.axis.input;
    (inside ? convolve_dense_tile<Taps, Stride, true>
            : convolve_dense_tile<Taps, Stride, false>)(line, activation, pixel, count);
    activation.apply_rest(line.y + pixel * line.channels, count * line.channels);
  }
}

}  // namespace ortcore::cpu::ORTCORE_ISA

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

// A window of at most 3 x 3 is small enough for all the weights of some vectors of channels to stay
// in registers. They move along the line, adding each column to the sums that are under way.
template <int Lines, int Stride, int Vectors>
ORTCORE_INLINE void slide_three_taps(const SlidingLine& line, const SplitActivation& activation,
                                     int64_t channel, Prefetcher& prefetcher) {
  using Sums = Tile<1, Vectors>;
  constexpr int kNewBytes = Stride * sizeof(Sums);  // Of each line, for one pixel of output.
  const Interval pixels = line.pixels;
  const int64_t channels = line.channels, first = line.axis.source(pixels.begin, 0);
  const uint64_t width = line.axis.input, step = channels * sizeof(float);
  const Floats low = splat(activation.low), high = splat(activation.high);
  Tile<3, Vectors> weights[Lines];
  uintptr_t x[Lines];
  ORTCORE_UNROLL
  for (int s = 0; s < Lines; ++s) {
    x[s] = uintptr_t(line.sources[s].x);
    const float* taps = line.sources[s].weights + channel;
    weights[s].for_each([=](Floats& w, int tap, int j) { w = load(taps + tap * channels + j); });
  }
  Sums bias;
  if (line.bias) bias.for_each([&](Floats& b, int, int j) { b = load(line.bias + channel + j); });

  // Columns in the leading padding wrap round to large numbers.
  uint64_t column = first, offset = first * step + channel * sizeof(float);
  // Adds the next column, unless it is padding, to each of `sums`: to the first with the weights of
  // `last_tap`, and to each later one with those of the tap before.
  const auto take_column = [&](int last_tap, auto&... sums) __attribute__((always_inline)) {
    if (column < width) [[likely]] {
      ORTCORE_UNROLL
      for (int s = 0; s < Lines; ++s) {
        ORTCORE_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Floats value = load(reinterpret_cast<const float*>(x[s] + offset) + v * kLanes);
          int tap = last_tap;
          ((add_product(sums.sums[0][v], value, weights[s].sums[tap][v]), tap -= Stride), ...);
        }
      }
    }
    ++column, offset += step;
  };
  Sums now = bias, soon = bias;  // The sums of the next two pixels.
  take_column(0, now);
  if constexpr (Stride == 1) take_column(1, now, soon);
  const int64_t second_upcoming = line.second_upcoming;
  float* y = line.y + pixels.begin * channels + channel;
  for (int64_t left = pixels.size(); left > 0; --left, y += channels) {
    for (int i = 0; i < kNewBytes; i += kCacheLine) {
      if constexpr (Stride > 1) Prefetcher{prefetcher.address + second_upcoming, 0}.advance();
      prefetcher.advance();
    }
    Sums later = bias;
    if constexpr (Stride == 1) {
      take_column(2, now, soon, later);
    } else {
      take_column(1, now);
      take_column(2, now, soon);
    }
    now.for_each([=](Floats& sum, int, int j) { store(y + j, at_most(at_least(sum, low), high)); });
    now = soon, soon = later;
  }
}

template <int Lines, int Stride>
[[gnu::noinline]] void slide_all_channels(const SlidingLine& line,
                                          const SplitActivation& activation) {
  // The sums of one vector are too few to hide their latency, but only 32 registers can hold two.
  constexpr int kVectors = kRegisters / 16, kWidth = kVectors * kLanes;
  Prefetcher prefetcher = {line.upcoming, smaller(Stride * kVectors * sizeof(Floats), kCacheLine)};
  int64_t channel = 0;
  for (; kVectors > 1 && channel + kWidth <= line.channels; channel += kWidth) {
    slide_three_taps<Lines, Stride, kVectors>(line, activation, channel, prefetcher);
  }
  for (; channel < line.channels; channel += kLanes) {
    const int64_t first = smaller(channel, line.channels - kLanes);
    slide_three_taps<Lines, Stride, 1>(line, activation, first, prefetcher);
  }
}

// As `convolve_dense<3, Stride>`, for one to three source lines and no addend.
template <int Stride>
void convolve_three_taps(const SlidingLine& line) {
  const SplitActivation activation(line.activation);
  with_constant<3>(line.source_count,
                   [&]<int Lines>() { slide_all_channels<Lines, Stride>(line, activation); });
  activation.apply_rest(line.y + line.pixels.begin * line.channels,
                        line.pixels.size() * line.channels);
}

}  // namespace ortcore::cpu::ORTCORE_ISA

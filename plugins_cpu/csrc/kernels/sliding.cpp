#include "kernels/sliding.h"

#include "simd/activation.h"
#include "simd/depthwise.h"
#include "simd/tile.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

enum class Kind { Depthwise, Maximum, Average };

// Computes `Vectors` vectors of channels, for adjacent pixels whose windows have the same taps.
// Unless `Whole`, there are fewer channels than one vector holds.
template <Kind K, int Pixels, int Vectors, bool Whole>
ORTCORE_INLINE void slide_tile(const SlidingLine& line, const SplitActivation& activation,
                               int64_t pixel, Interval taps, int64_t channel) {
  const WindowAxis& axis = line.axis;
  const int64_t channels = line.channels;
  const auto read = [=](const float* x) { return Whole ? load(x) : load_first(x, channels); };
  Tile<Pixels, Vectors> tile;
  if constexpr (K == Kind::Maximum) {
    tile.for_each([](Floats& best, int, int) { best = splat(-kInfinity); });
  }
  const int64_t pixel_step = Pixels > 1 ? axis.stride * channels : 0;
  const int64_t tap_step = taps.size() > 1 ? axis.dilation * channels : 0;
  const int64_t source_count = taps.size() > 0 ? line.source_count : 0;
  for (int64_t s = 0; s < source_count; ++s) {
    const float* x = line.sources[s].x + axis.source(pixel, taps.begin) * channels + channel;
    const float* weights = line.sources[s].weights;
    if constexpr (K == Kind::Depthwise) weights += taps.begin * channels + channel;
    ORTCORE_DO_NOT_UNROLL
    for (int64_t left = taps.size(); left > 0; --left, x += tap_step) {
      // Hides the stride from the compiler, which would otherwise keep a pointer for each pixel.
      asm("" : "+r"(x));
      if constexpr (K == Kind::Depthwise) {
        Floats weight[Vectors];
        ORTCORE_UNROLL
        for (int v = 0; v < Vectors; ++v) weight[v] = read(weights + v * kLanes);
        weights += channels;
        tile.for_each([&](Floats& sum, int p, int j) {
          sum = multiply_add(read(x + p * pixel_step + j), weight[j / kLanes], sum);
        });
      } else {
        tile.for_each([&](Floats& total, int p, int j) {
          const Floats value = read(x + p * pixel_step + j);
          total = K == Kind::Maximum ? maximum(total, value) : total + value;
        });
      }
    }
  }

  const int64_t at = pixel * channels + channel;
  if constexpr (K == Kind::Depthwise) {
    apply_epilogue(tile, line, activation, at, channel, Pixels, read);
  } else if constexpr (K == Kind::Average) {
    const float count = line.padded_source_count
                            ? line.padded_source_count * axis.padded_tap_count(pixel)
                            : larger(source_count * taps.size(), 1);
    tile.for_each([=](Floats& sum, int, int) { sum /= count; });
  }
  float* y = line.y + at;
  tile.for_each([=](Floats& result, int p, int j) {
    Whole ? store(y + p * channels + j, result) : store_first(y + p * channels, result, channels);
  });
}

// The last vectors overlap the ones before, where the channels do not fill them.
template <Kind K, int Pixels, int Vectors, bool Whole = true>
[[gnu::noinline]] void slide_channels(const SlidingLine& line, const SplitActivation& activation,
                                      int64_t pixel, Interval taps) {
  constexpr int kWidth = Vectors * kLanes;
  Prefetcher prefetcher = {
      line.upcoming + (pixel - line.pixels.begin) * line.channels * sizeof(float), kCacheLine};
  for (int64_t channel = 0; channel < line.channels; channel += kWidth) {
    const int64_t first = Whole ? smaller(channel, line.channels - kWidth) : 0;
    for (int i = 0; i < Pixels * kWidth * int{sizeof(float)}; i += kCacheLine) prefetcher.advance();
    slide_tile<K, Pixels, Vectors, Whole>(line, activation, pixel, taps, first);
  }
}

template <Kind K>
void slide(const SlidingLine& line) {
  const auto widest =
      line.channels < kLanes ? slide_channels<K, kPixels, 1, false> : slide_channels<K, kPixels, 1>;
  const WindowAxis& axis = line.axis;
  const SplitActivation activation(line.activation);
  const int64_t channels = line.channels, end = line.pixels.end;
  const int64_t span = (axis.kernel - 1) * axis.dilation;
  const Interval inside = steps_within(-axis.before, axis.stride, end, axis.input - span);
  const Interval all_taps = {0, axis.kernel};
  for (int64_t pixel = line.pixels.begin, count; pixel < end; pixel += count) {
    const int64_t room = pixel >= inside.begin ? inside.end - pixel : 0;
    if (room >= kPixels) {
      count = kPixels;
      widest(line, activation, pixel, all_taps);
    } else if (room >= kPixels / 2 && channels >= 2 * kLanes) {
      count = kPixels / 2;
      slide_channels<K, kPixels / 2, 2>(line, activation, pixel, all_taps);
    } else {
      count = 1;
      const Interval taps = axis.taps(pixel);
      if (channels >= 4 * kLanes) {
        slide_channels<K, 1, 4>(line, activation, pixel, taps);
      } else if (channels >= kLanes) {
        slide_channels<K, 1, 1>(line, activation, pixel, taps);
      } else {
        slide_channels<K, 1, 1, false>(line, activation, pixel, taps);
      }
    }
    activation.apply_rest(line.y + pixel * channels, count * channels);
  }
}

// The usual windows have kernels of their own, which keep a line's weights in registers.
void convolve_depthwise(const SlidingLine& line) {
  const WindowAxis& axis = line.axis;
  if (line.channels >= kLanes && axis.dilation == 1 && axis.before >= 0 &&
      axis.before < axis.kernel) {
    if (axis.kernel == 3 && line.source_count >= 1 && line.source_count <= 3 && !line.addend) {
      if (axis.stride == 1) return convolve_three_taps<1>(line);
      if (axis.stride == 2) return convolve_three_taps<2>(line);
    }
    if (axis.kernel == 3 && axis.stride == 1) return convolve_dense<3, 1>(line);
    if (axis.kernel == 5 && axis.stride == 1) return convolve_dense<5, 1>(line);
    if (axis.kernel == 7 && axis.stride == 1) return convolve_dense<7, 1>(line);
    if (axis.kernel == 3 && axis.stride == 2) return convolve_dense<3, 2>(line);
    if (axis.kernel == 5 && axis.stride == 2) return convolve_dense<5, 2>(line);
  }
  slide<Kind::Depthwise>(line);
}

}  // namespace

constinit const SlidingKernels sliding_kernels = {convolve_depthwise, slide<Kind::Maximum>,
                                                  slide<Kind::Average>};

}  // namespace ortcore::cpu::ORTCORE_ISA

#include "kernels/channels.h"

#include "simd/loops.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

void normalize_rows(const float* x, float* y, int64_t rows, int64_t channels, const float* mean,
                    const float* scale, const float* shift) {
  const auto each = [](Floats v, Floats m, Floats a, Floats b) {
    return multiply_add(v - m, a, b);
  };
  for (int64_t r = 0; r < rows; ++r) {
    transform(y + r * channels, channels, each, x + r * channels, mean, scale, shift);
  }
}

void normalize_run(const float* x, float* y, int64_t count, float mean, float scale, float shift) {
  transform(
      y, count, [=](Floats v) { return multiply_add(v - mean, splat(scale), splat(shift)); }, x);
}

// Short blocks are summed in float and added up in double, so the error does not grow with `rows`.
void sum_rows(const float* x, int64_t rows, int64_t channels, const float* mean, double* totals) {
  constexpr int64_t kBlock = 32;
  for (int64_t top = 0; top < rows; top += kBlock) {
    const int64_t bottom = smaller(top + kBlock, rows);
    for (int64_t c = 0; c < channels; c += kLanes) {
      const int64_t count = smaller(kLanes, channels - c);
      const auto read = [=](const float* v) {
        return count == kLanes ? load(v + c) : load_first(v + c, count);
      };
      Floats sum = {};
      if (mean) {
        const Floats centre = read(mean);
        for (int64_t r = top; r < bottom; ++r) {
          const Floats deviation = read(x + r * channels) - centre;
          sum += deviation * deviation;
        }
      } else {
        for (int64_t r = top; r < bottom; ++r) sum += read(x + r * channels);
      }
      alignas(Floats) float lanes[kLanes];
      store(lanes, sum);
      for (int64_t lane = 0; lane < count; ++lane) totals[c + lane] += lanes[lane];
    }
  }
}

void sum_run(const float* x, int64_t count, const float* mean, double* total) {
  if (mean) {
    *total +=
        sum_over(x, count, [centre = *mean](Floats v) { return (v - centre) * (v - centre); });
  } else {
    *total += sum_over(x, count, [](Floats v) { return v; });
  }
}

void blend(const float* x, const int64_t* offsets, const float* weights, int64_t taps, float* y,
           int64_t count) {
  const Floats first = splat(weights[0]);
  if (taps == 2) {
    const Floats second = splat(weights[1]);
    return transform(
        y, count, [=](Floats a, Floats b) { return multiply_add(b, second, a * first); },
        x + offsets[0], x + offsets[1]);
  }
  transform(y, count, [=](Floats v) { return v * first; }, x + offsets[0]);
  for (int64_t t = 1; t < taps; ++t) {
    const Floats weight = splat(weights[t]);
    transform(
        y, count, [=](Floats v, Floats sum) { return multiply_add(v, weight, sum); },
        x + offsets[t], y);
  }
}

}  // namespace

constinit const ChannelKernels channel_kernels = {normalize_rows, normalize_run, sum_rows, sum_run,
                                                  blend};

}  // namespace ortcore::cpu::ORTCORE_ISA

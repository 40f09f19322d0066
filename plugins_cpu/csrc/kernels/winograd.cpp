#include "kernels/winograd.h"

#include "simd/activation.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

constexpr int kSize = kWinogradOutputs, kSide = kWinogradInputs;

ORTCORE_INLINE void expand(const Floats (&d)[4], Floats (&v)[4]) {
  v[0] = d[0] - d[2];
  v[1] = d[1] + d[2];
  v[2] = d[2] - d[1];
  v[3] = d[3] - d[1];
}

ORTCORE_INLINE void contract(const Floats (&m)[4], Floats (&y)[2]) {
  y[0] = m[0] + m[1] + m[2];
  y[1] = m[1] - m[2] + m[3];
}

// In both directions, the last vector overlaps the one before if the channels do not fill it.
void transform_input(const float* const* pixels, int64_t channels, float* transformed,
                     int64_t position_stride) {
  for (int64_t next = 0; next < channels; next += kLanes) {
    const int64_t channel = smaller(next, channels - kLanes);
    Floats columns[kSide][kSide], line[kSide], result[kSide];
    ORTCORE_UNROLL
    for (int j = 0; j < kSide; ++j) {
      ORTCORE_UNROLL
      for (int i = 0; i < kSide; ++i) line[i] = load(pixels[i * kSide + j] + channel);
      expand(line, columns[j]);
    }
    float* target = transformed + channel;
    ORTCORE_UNROLL
    for (int i = 0; i < kSide; ++i) {
      ORTCORE_UNROLL
      for (int j = 0; j < kSide; ++j) line[j] = columns[j][i];
      expand(line, result);
      ORTCORE_UNROLL
      for (int j = 0; j < kSide; ++j, target += position_stride) store(target, result[j]);
    }
  }
}

bool transform_output(const WinogradOutput& given) {
  const WinogradOutput tile = given;
  const SplitActivation activation(tile.activation);
  Floats zero_if_finite = {};
  for (int64_t next = 0; next < tile.channels; next += kLanes) {
    const int64_t channel = smaller(next, tile.channels - kLanes);
    Floats rows[kSide][kSize], line[kSide], result[kSize];
    const float* source = tile.transformed + channel;
    ORTCORE_UNROLL
    for (int i = 0; i < kSide; ++i) {
      ORTCORE_UNROLL
      for (int j = 0; j < kSide; ++j, source += tile.position_stride) line[j] = load(source);
      contract(line, rows[i]);
    }
    const Floats bias = tile.bias ? load(tile.bias + channel) : Floats{};
    ORTCORE_UNROLL
    for (int j = 0; j < kSize; ++j) {
      if (j >= tile.columns) break;
      ORTCORE_UNROLL
      for (int i = 0; i < kSide; ++i) line[i] = rows[i][j];
      contract(line, result);
      ORTCORE_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (i >= tile.rows) break;
        const int64_t at = i * tile.row_stride + j * tile.channels + channel;
        Floats sum = result[i];
        const Floats zero_or_nan = sum - sum;
        zero_if_finite += zero_or_nan;
        if (tile.direct_sums) {
          const float* direct = tile.direct_sums + (i * kSize + j) * tile.channels + channel;
          sum = zero_or_nan == 0 ? sum : load(direct);
        }
        sum += bias;
        if (tile.addend) sum += load(tile.addend + at);
        store(tile.y + at, clamp(sum, activation.low, activation.high));
      }
    }
  }
  for (int64_t i = 0; i < tile.rows; ++i) {
    activation.apply_rest(tile.y + i * tile.row_stride, tile.columns * tile.channels);
  }
  return sum_of_lanes(zero_if_finite) == 0;
}

}  // namespace

constinit const WinogradKernels winograd_kernels = {transform_input, transform_output};

}  // namespace ortcore::cpu::ORTCORE_ISA

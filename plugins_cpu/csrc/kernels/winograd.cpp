#include "kernels/winograd.h"

#include "simd/activation.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

constexpr float kA = kWinogradNear, kB = kWinogradFar;

ORTCORE_INLINE Floats plus(Floats x, float factor, Floats y) {
  return multiply_add(splat(factor), y, x);
}

ORTCORE_INLINE void expand(const Floats (&d)[4], Floats (&v)[4]) {
  v[0] = d[0] - d[2];
  v[1] = d[1] + d[2];
  v[2] = d[2] - d[1];
  v[3] = d[3] - d[1];
}

ORTCORE_INLINE void expand(const Floats (&d)[6], Floats (&v)[6]) {
  constexpr float kProduct = kA * kA * kB * kB, kSum = kA * kA + kB * kB;
  const Floats even_a = plus(d[4], -kB * kB, d[2]), odd_a = plus(d[3], -kB * kB, d[1]);
  const Floats even_b = plus(d[4], -kA * kA, d[2]), odd_b = plus(d[3], -kA * kA, d[1]);
  v[0] = plus(plus(d[4], -kSum, d[2]), kProduct, d[0]);
  v[1] = plus(even_a, kA, odd_a);
  v[2] = plus(even_a, -kA, odd_a);
  v[3] = plus(even_b, kB, odd_b);
  v[4] = plus(even_b, -kB, odd_b);
  v[5] = plus(plus(d[5], -kSum, d[3]), kProduct, d[1]);
}

ORTCORE_INLINE void contract(const Floats (&m)[4], Floats (&y)[2]) {
  y[0] = m[0] + m[1] + m[2];
  y[1] = m[1] - m[2] + m[3];
}

ORTCORE_INLINE void contract(const Floats (&m)[6], Floats (&y)[4]) {
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = plus(kA * odd_a, kB, odd_b);
  y[2] = plus(kA * kA * even_a, kB * kB, even_b);
  y[3] = plus(plus(m[5], kA * kA * kA, odd_a), kB * kB * kB, odd_b);
}

// In both directions, the last vector overlaps the one before if the channels do not fill it.
template <int Size>
void transform_input(const float* const* pixels, int64_t channels, float* transformed,
                     int64_t position_stride) {
  constexpr int kSide = Size + 2;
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

template <int Size>
void transform_output(const WinogradOutput& given) {
  constexpr int kSide = Size + 2;
  const WinogradOutput tile = given;
  const SplitActivation activation(tile.activation);
  for (int64_t next = 0; next < tile.channels; next += kLanes) {
    const int64_t channel = smaller(next, tile.channels - kLanes);
    Floats rows[kSide][Size], line[kSide], result[Size];
    const float* source = tile.transformed + channel;
    ORTCORE_UNROLL
    for (int i = 0; i < kSide; ++i) {
      ORTCORE_UNROLL
      for (int j = 0; j < kSide; ++j, source += tile.position_stride) line[j] = load(source);
      contract(line, rows[i]);
    }
    const Floats bias = tile.bias ? load(tile.bias + channel) : Floats{};
    ORTCORE_UNROLL
    for (int j = 0; j < Size; ++j) {
      if (j >= tile.columns) break;
      ORTCORE_UNROLL
      for (int i = 0; i < kSide; ++i) line[i] = rows[i][j];
      contract(line, result);
      ORTCORE_UNROLL
      for (int i = 0; i < Size; ++i) {
        if (i >= tile.rows) break;
        const int64_t at = i * tile.row_stride + j * tile.channels + channel;
        Floats sum = result[i] + bias;
        if (tile.addend) sum += load(tile.addend + at);
        store(tile.y + at, clamp(sum, activation.low, activation.high));
      }
    }
  }
  for (int64_t i = 0; i < tile.rows; ++i) {
    activation.apply_rest(tile.y + i * tile.row_stride, tile.columns * tile.channels);
  }
}

}  // namespace

constinit const WinogradKernels winograd_kernels = {{transform_input<2>, transform_output<2>},
                                                    {transform_input<4>, transform_output<4>}};

}  // namespace ortcore::cpu::ORTCORE_ISA

#include "kernels/functions.h"

#include "simd/functions.h"
#include "simd/loops.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// From 2^23 up, every float is an integer.
ORTCORE_INLINE Floats nearest_whole(Floats x) {
  const Floats size = absolute(x);
  return with_sign_of(size < 0x1p23f ? size + 0x1p23f - 0x1p23f : size, x);
}

ORTCORE_INLINE Floats floor(Floats x) {
  const Floats nearest = nearest_whole(x);
  return nearest > x ? nearest - 1 : nearest;
}

// Near zero, where exp(x) - 1 would cancel, the Taylor series is accurate to one rounding error.
ORTCORE_INLINE Floats exp_minus_one(Floats x) {
  const Floats series =
      x * polynomial(x, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return absolute(x) < 0.35f ? series : exp(x) - 1;
}

// Computes sin(x + quarter_turns * pi / 2), with an absolute error of about one ulp of 1.
ORTCORE_INLINE Floats sine(Floats x, uint32_t quarter_turns) {
  // Pi / 2 is split so that its first two parts, times any quadrant number below this, are exact.
  constexpr float kLargest = 8192;
  const Floats shifted = x * 0.636619772f + kRounder, turns = shifted - kRounder;
  const Floats rest = x - turns * 0x1.92p0f - turns * 0x1.fb4p-12f - turns * 0x1.4442d2p-24f;
  const Floats square = rest * rest;
  const Floats odd = rest * polynomial(square, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Floats even = polynomial(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320);
  const Bits quadrant = Bits(shifted) + quarter_turns;
  Floats y = Floats(Bits((quadrant & 1) != 0 ? even : odd) ^ ((quadrant & 2) << 30));
  if (max_of_lanes(absolute(x)) < kLargest) return y;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (__builtin_fabsf(x[lane]) < kLargest) continue;
    y[lane] = quarter_turns ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  }
  return y;
}

void apply(FunctionKind kind, float alpha, float beta, const float* x, float* y, int64_t count) {
  const auto run = [=](auto each) { transform(y, count, each, x); };
  switch (kind) {
    case FunctionKind::Floor:
      return run([](Floats v) { return floor(v); });
    case FunctionKind::Ceil:
      return run([](Floats v) { return -floor(-v); });
    case FunctionKind::Round:
      return run([](Floats v) { return nearest_whole(v); });
    case FunctionKind::Sin:
    case FunctionKind::Cos:
      return run([=](Floats v) { return sine(v, kind == FunctionKind::Cos); });
    case FunctionKind::Elu:
    case FunctionKind::Selu:
    case FunctionKind::Celu:
      const float inner = kind == FunctionKind::Celu ? 1 / alpha : 1;
      const float outer = kind == FunctionKind::Selu ? beta : 1;
      return run([=](Floats v) { return outer * (v < 0 ? alpha * exp_minus_one(v * inner) : v); });
  }
}

int64_t from_float16([[maybe_unused]] const uint16_t* x, [[maybe_unused]] float* y,
                     [[maybe_unused]] int64_t count) {
  int64_t i = 0;
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x + i));
    _mm256_storeu_ps(y + i, _mm256_cvtph_ps(halves));
  }
#elif defined(ORTCORE_ISA_NEON)
  for (; i + 4 <= count; i += 4) {
    vst1q_f32(y + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x + i))));
  }
#endif
  return i;
}

int64_t to_float16([[maybe_unused]] const float* x, [[maybe_unused]] uint16_t* y,
                   [[maybe_unused]] int64_t count) {
  int64_t i = 0;
#if defined(ORTCORE_ISA_AVX512) || defined(ORTCORE_ISA_AVX2)
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(x + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(y + i), halves);
  }
#elif defined(ORTCORE_ISA_NEON)
  for (; i + 4 <= count; i += 4) {
    vst1_u16(y + i, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(x + i))));
  }
#endif
  return i;
}

}  // namespace

constinit const FunctionKernels function_kernels = {apply, from_float16, to_float16};

}  // namespace ortcore::cpu::ORTCORE_ISA

// Elementary functions of vectors, within a few units in the last place unless they say otherwise.
// The polynomials are minimax fits on the stated ranges, lowest power first. Where `V` appears,
// it is `Floats` or `Bundle`.
#pragma once

#include "simd/bundle.h"
#ifdef ORTCORE_ISA_AVX512
#include "simd/normal_tail.h"
#endif

namespace ortcore::cpu::ORTCORE_ISA {

template <typename V, typename... Higher>
ORTCORE_INLINE V polynomial(V x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return each([=](Floats) { return splat(constant); }, x);
  } else {
    const V rest = polynomial(x, higher...);
    const Floats c = splat(constant);
    return each([=](Floats v, Floats rest) { return multiply_add(rest, v, c); }, x, rest);
  }
}

inline constexpr float kLog2E = 1.44269504f;
// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
inline constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// Adding this rounds a small float to an integer, which then lies in the sum's lowest bits.
inline constexpr float kRounder = 0x1.8p23f;

// 2^x for x in [-126, 127].
template <typename V>
ORTCORE_INLINE V exp2_in_range(V x) {
  const V rounded = each([](Floats v) { return v + (kRounder + 127); }, x);
  const V fraction =
      each([](Floats v, Floats r) { return v - (r - (kRounder + 127)); }, x, rounded);
  const V power = polynomial(fraction, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f,
                             0.00967151299f, 0.00132647261f);  // On [-0.5, 0.5].
  return each([](Floats r, Floats p) { return Floats(Bits(r) << 23) * p; }, rounded, power);
}

// e^x for x <= 0, as softmax needs it. The absolute error is below 3e-7. Results under 2^-100 are
// flushed to zero, so that no subnormal slows the matmul that follows.
template <typename V>
ORTCORE_INLINE V exp_of_nonpositive(V x) {
  // This bound rounds to the exponent that stands for zero.
  const auto exponent = [](Floats v) { return v < -69.3f ? splat(-127) : v * kLog2E; };
  return exp2_in_range(each(exponent, x));
}

template <typename V>
ORTCORE_INLINE V exp(V x) {
  // Past these, the result is zero or infinite.
  x = each([](Floats v) { return clamp(v, -104.5f, 89); }, x);
  const V rounded = polynomial(x, kRounder, kLog2E);
  const auto reduce = [](Floats v, Floats rounded) {
    const Floats n = rounded - kRounder;
    return multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), v));
  };
  const V e_to_r = polynomial(each(reduce, x, rounded), 1.f, 1.f, 0.49999994f, 0.166665211f,
                              0.041668389f, 0.0083687352f, 0.00138145592f);  // On |r| <= ln(2) / 2.
  // Zero is selected, because reaching it by underflow is slow on Intel processors.
  const auto scale = [](Floats v, Floats rounded, Floats e_to_r) -> Floats {
#ifdef ORTCORE_ISA_AVX512
    const __mmask16 is_kept = _mm512_cmp_ps_mask(v, splat(-104), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(is_kept, e_to_r, rounded - kRounder);
#else
    // 2^n as two factors, because it need not be a normal float itself.
    const Bits twice_biased = Bits(rounded) - Bits(splat(kRounder - 2 * 127));
    const Bits half = twice_biased >> 1;
    return (v < -104 ? Floats{} : e_to_r) * Floats(half << 23) *
           Floats((twice_biased - half) << 23);
#endif
  };
  return each(scale, x, rounded, e_to_r);
}

ORTCORE_INLINE Floats log(Floats x) {
  // x = m * 2^n, with m in [sqrt(1/2), sqrt(2)).
  const Integers subnormal = x < 0x1p-126f;
  const Bits bits = Bits(subnormal ? x * 0x1p23f : x);
  const Integers exponent = Integers(bits - Bits(splat(0.70710678f))) >> 23;
  const Floats m = Floats(bits - (Bits(exponent) << 23));
  const Floats n = __builtin_convertvector(exponent - (subnormal & 23), Floats);
  // ln m = 2 artanh s, by its series.
  const Floats s = (m - 1) / (m + 1);
  const Floats log_m = s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  Floats y = multiply_add(n, splat(kLn2High), multiply_add(n, splat(kLn2Low), log_m));
  y = x < kInfinity ? y : x;
  y = x < 0 ? splat(__builtin_nanf("")) : y;
  return x == 0 ? splat(-kInfinity) : y;
}

ORTCORE_INLINE Floats erf(Floats x) {
  const Floats a = at_most(absolute(x), splat(4));
  const Floats below_one =
      a * polynomial(a * a, 1.12837911f, -0.37612626f, 0.112836003f, -0.0268544443f, 0.00518953567f,
                     -0.000802084222f, 7.88912294e-05f);
  const Floats log2_erfc =
      polynomial(a, -0.00173509284f, -1.6210444f, -0.928845286f, -0.141765118f, 0.0282461494f,
                 -0.00346510019f, 0.00019211309f);  // On [1, 4].
  return with_sign_of(a < 1 ? below_one : 1 - exp2_in_range(log2_erfc), x);
}

ORTCORE_INLINE Floats tanh(Floats x) {
  const Floats a = at_most(absolute(x), splat(10));
  const Floats near_zero = a * polynomial(a * a, 1.f, -0.333332837f, 0.133314908f, -0.0537434965f,
                                          0.0206505861f, -0.00571704376f);
  return with_sign_of(a < 0.625f ? near_zero : 1 - 2 / (exp2_in_range(a * (2 * kLog2E)) + 1), x);
}

template <typename V>
ORTCORE_INLINE V sigmoid(V x) {
  const V e = exp(each([](Floats v) { return -absolute(v); }, x));
  return each([](Floats v, Floats e) { return (v < 0 ? e : splat(1)) / (1 + e); }, x, e);
}

// x / (1 + 2^exponent). The exponent's own rounding costs the far tail some relative precision.
template <typename V>
ORTCORE_INLINE V gate(V x, V exponent) {
  const V e = exp2_in_range(each([](Floats v) { return clamp(v, -64, 64); }, exponent));
  const auto divide = [](Floats v, Floats exponent, Floats e) {
    return v / (1 + (exponent > 64 ? splat(kInfinity) : e));
  };
  return each(divide, x, exponent, e);
}

template <typename V>
ORTCORE_INLINE V swish(V x, float alpha) {
  return gate(x, each([=](Floats v) { return v * (-kLog2E * alpha); }, x));
}

// ln(1 + x) for finite x >= 0. The quotient restores what rounding the sum lost.
ORTCORE_INLINE Floats log1p(Floats x) {
  const Floats sum = 1 + x;
  return log(sum) + (x - (sum - 1)) / sum;
}

ORTCORE_INLINE Floats softplus(Floats x) {
  return at_least(x, Floats{}) + log1p(exp(-absolute(x)));
}

// Through the normal distribution's tail, so that negative inputs suffer no cancellation.
template <typename V>
ORTCORE_INLINE V gelu(V x) {
#ifdef ORTCORE_ISA_AVX512
  const V tail = each([](Floats v) { return normal_tail(absolute(v)); }, x);
  return each([](Floats v, Floats tail) { return v * (v < 0 ? tail : 1 - tail); }, x, tail);
#else
  const V a = each([](Floats v) { return at_most(absolute(v), splat(6)); }, x);
  const V tail = exp2_in_range(polynomial(a, -1.f, -1.15110838f, -0.45917204f, -0.052627299f,
                                          0.00727774762f, -0.000316047051f, -0.000107173495f,
                                          2.19698595e-05f, -1.33388153e-06f));
  const auto weigh = [](Floats v, Floats tail) {
    return v * (v < 0 ? (v > -6 ? tail : Floats{}) : 1 - tail);
  };
  return each(weigh, x, tail);
#endif
}

// (1 + tanh u) / 2 = sigmoid 2u, where u = sqrt(2 / pi) (x + 0.044715 x^3).
template <typename V>
ORTCORE_INLINE V gelu_tanh(V x) {
  constexpr float kScale = -2 * 0.797884561f * kLog2E;
  return gate(x,
              each([](Floats v) { return v * polynomial(v * v, kScale, kScale * 0.044715f); }, x));
}

}  // namespace ortcore::cpu::ORTCORE_ISA

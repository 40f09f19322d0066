// The functions that formulas.py refers to. elementwise.py writes the kernels that call them.

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ inline float softplus(float x) { return larger(x, 0.0f) + log1pf(expf(-fabsf(x))); }

__device__ inline float unit_clip(float x) { return smaller(larger(x, 0.0f), 1.0f); }

// erfc, and the sigmoid below, keep the digits of the negative tail that 1 + erf would lose.
__device__ inline float gelu(float x) { return 0.5f * x * erfcf(-0.70710678f * x); }

__device__ inline float gelu_tanh(float x) {
  return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
}

template <class T>
__device__ inline T divide(T a, T b, const Reporter& reporter) {
  if (b == 0) {
    reporter.report(0, 0);
    return 0;
  }
  return T(-1) < T(0) && b == T(-1) ? T(0 - u64(a)) : T(a / b);
}

// The remainder has the sign of `a` if `truncated`, and otherwise that of `b`.
template <class T>
__device__ inline T modulo(T a, T b, bool truncated, const Reporter& reporter) {
  const T rest = T(u64(a) - u64(divide(a, b, reporter)) * u64(b));
  return !truncated && rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

// Gives the result of fmod the sign of the divisor, unless `truncated`.
template <class T>
__device__ inline T signed_rest(T rest, T b, bool truncated) {
  if (truncated) return rest;
  if (rest == 0) return b < 0 ? -T(0) : T(0);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

// An integer's power. CUDA's pow may be an ulp short of a whole number, which would then truncate.
template <class T, class Exponent>
__device__ inline T integer_power(T base, Exponent exponent) {
  if constexpr (Exponent(0.5) != 0) {
    const bool is_whole = exponent >= 0 && exponent < 64 && exponent == int(exponent);
    if (!is_whole) return T(pow(double(base), double(exponent)));
  }
  const bool is_unit = base == 1 || (T(-1) < T(0) && base == T(-1));
  if (exponent < 0 && !is_unit) return 0;
  u64 result = 1, factor = u64(base);
  for (u64 bits = u64(exponent); bits != 0; bits >>= 1, factor *= factor) {
    if (bits & 1) result *= factor;
  }
  return T(result);
}

// C++ leaves a shift by the type's width or more undefined. Here it shifts every bit out.
template <class T>
__device__ inline T shift_left(T a, T b) {
  return u64(b) < 8 * sizeof(T) ? T(u64(a) << b) : T(0);
}
template <class T>
__device__ inline T shift_right(T a, T b) {
  return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0);
}

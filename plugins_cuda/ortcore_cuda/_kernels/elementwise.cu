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

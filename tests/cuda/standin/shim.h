// Lets g++ compile a kernel's text for the CPU. It includes nothing, so that this is quick.

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct Place {
  unsigned x;
};

extern "C" {
extern Place threadIdx, blockIdx, gridDim;
void __syncthreads();
unsigned long long standin_exchange(unsigned long long value, unsigned lane);

float acosf(float), acoshf(float), asinf(float), asinhf(float), atanf(float), atanhf(float);
float ceilf(float), cosf(float), coshf(float), erff(float), erfcf(float), expf(float);
float expm1f(float), fabsf(float), floorf(float), logf(float), log1pf(float), rintf(float);
float sinf(float), sinhf(float), sqrtf(float), tanf(float), tanhf(float), powf(float, float);
float fmaf(float, float, float), fmodf(float, float);
double atan(double), cos(double), erf(double), exp(double), fabs(double), floor(double);
double log(double), sin(double), sqrt(double), tanh(double), pow(double, double);
double fmod(double, double);
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = standin_exchange(bits, lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float value) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}

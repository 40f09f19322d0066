// What every kernel shares. A kernel is a struct of 8-byte fields, its arguments, with a run().
// Nothing is included, so that NVRTC needs no headers.

using i64 = long long;
using u64 = unsigned long long;

constexpr int kBlock = 256;  // Threads, in every launch.
constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

#ifdef __CUDACC_RTC__
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct Half {
  unsigned short bits;
  __device__ Half(float value) : bits(float_to_half(value)) {}
};

struct Bfloat {
  unsigned short bits;
  __device__ Bfloat(float value) {
    const unsigned wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // Ties to even.
  }
};

// Returns an element in the type that arithmetic on it is done in.
template <class T>
__device__ inline T widen(T value) {
  return value;
}
__device__ inline float widen(Half value) { return half_to_float(value.bits); }
__device__ inline float widen(Bfloat value) { return __uint_as_float(unsigned(value.bits) << 16); }

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

// Unlike fmaxf and fminf, these keep a NaN.
template <class T>
__device__ inline T larger(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
__device__ inline T smaller(T a, T b) {
  return a < b || a != a ? a : b;
}

// A kernel's error report. It is in host memory, and is read after a wait for the stream.
struct Status {
  i64 site, value, bound;
};

struct Reporter {
  volatile Status* status;
  i64 site;

  __device__ void report(i64 value, i64 bound) const {
    if (status->site != 0) return;  // A later fault may only be a result of the first.
    status->value = value;
    status->bound = bound;
    status->site = site;
  }
};

// Iterates over a shape, and gives the offset of each of several strided operands. `Index` is
// 32 bits wide whenever the count allows, since a 64-bit division costs several times as much.
template <class Index, int kRank, int kOperands>
struct Walk {
  i64 count;
  i64 sizes[kRank];
  i64 strides[kOperands][kRank];

  __device__ void locate(i64 position, i64 (&offsets)[kOperands]) const {
    Index rest = Index(position);
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand) offsets[operand] = 0;
#pragma unroll
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const Index next = axis == 0 ? 0 : rest / Index(sizes[axis]);
      const i64 index = i64(rest - next * Index(sizes[axis]));
      rest = next;
#pragma unroll
      for (int operand = 0; operand < kOperands; ++operand) {
        offsets[operand] += index * strides[operand][axis];
      }
    }
  }
};

// The kLanes threads that share one item of work: a thread, a warp or a block.
template <int kLanes>
struct Team {
  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static i64 first() { return (i64(blockIdx.x) * kBlock + threadIdx.x) / kLanes; }
  __device__ static i64 step() { return i64(gridDim.x) * (kBlock / kLanes); }

  // Every lane must call it, and every lane gets the result.
  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
    if constexpr (kLanes > 1) {
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
      }
    }
    if constexpr (kLanes > kWarp) {
      __shared__ T partial[kBlock / kWarp];
      __syncthreads();  // Another warp may still be reading the last call's.
      if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
      __syncthreads();
      value = partial[0];
      for (int warp = 1; warp < kBlock / kWarp; ++warp) value = combine(value, partial[warp]);
    }
    return value;
  }
};

using Thread = Team<1>;

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Times {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a * b;
  }
};

struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return larger(a, b);
  }
};

struct Smaller {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return smaller(a, b);
  }
};

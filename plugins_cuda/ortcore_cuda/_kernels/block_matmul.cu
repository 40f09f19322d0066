// MatMulNBits with 4 bits. Each column of the result has one row of packed weights, low bits first.

template <class T>
struct BlockWeights {
  const unsigned char* packed;
  const T* scales;
  const unsigned char* packed_zeros;  // At most one of these two is given.
  const T* zeros;
  i64 depth, blocks, block_shift;

  __device__ const unsigned char* row(i64 column) const {
    return packed + (column * blocks << (block_shift - 1));
  }

  __device__ float scale(i64 column, i64 k) const {
    return widen(scales[column * blocks + (k >> block_shift)]);
  }

  __device__ float zero(i64 column, i64 k) const {
    const i64 block = k >> block_shift;
    if (zeros) return widen(zeros[column * blocks + block]);
    if (!packed_zeros) return 8;
    return level(packed_zeros[column * ((blocks + 1) / 2) + block / 2], int(block % 2));
  }

  // Puts 4 bits into the mantissa of 2^23, since converting an integer is a slow instruction.
  __device__ static float level(unsigned bits, int index) {
    return __uint_as_float(0x4b000000u | (bits >> 4 * index & 15)) - 8388608.0f;
  }
};

// A warp reads one column's weights once, 8 for each lane at a time, for up to kRows rows of a.
// `depth` is a multiple of 8, and `a` and `packed` are aligned to 16 bytes, so every load is too.
template <class T, int kRows>
struct BlockMatvec {
  const T *a, *bias;
  T* y;
  BlockWeights<T> w;
  i64 rows, columns;

  struct alignas(16) Eight {
    T values[8];
  };

  __device__ void run() const {
    using Warp = Team<kWarp>;
    for (i64 column = Warp::first(); column < columns; column += Warp::step()) {
      const unsigned* words = reinterpret_cast<const unsigned*>(w.row(column));
      float sums[kRows] = {};
#pragma unroll 2
      for (i64 k = 8 * Warp::lane(); k < w.depth; k += 8 * kWarp) {
        const unsigned bits = words[k >> 3];
        const float scale = w.scale(column, k), zero = w.zero(column, k);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          // Rows past the last repeat it.
          const T* source = a + smaller(i64(row), rows - 1) * w.depth + k;
          const Eight x = *reinterpret_cast<const Eight*>(source);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            sums[row] = fmaf(widen(x.values[i]), (w.level(bits, i) - zero) * scale, sums[row]);
          }
        }
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float sum = Warp::reduce(sums[row], Plus());
        if (Warp::lane() == 0 && row < rows) {
          y[row * columns + column] = T(bias ? sum + widen(bias[column]) : sum);
        }
      }
    }
  }
};

// Writes the weights of `columns` columns from `first` on, as a matrix of [columns, depth].
template <class T>
struct Dequantize {
  T* y;
  BlockWeights<T> w;
  i64 first, columns;

  __device__ void run() const {
    using Warp = Team<kWarp>;
    for (i64 i = Warp::first(); i < columns; i += Warp::step()) {
      const i64 column = first + i;
      for (i64 k = Warp::lane(); k < w.depth; k += kWarp) {
        const float level = w.level(w.row(column)[k >> 1], int(k & 1));
        y[i * w.depth + k] = T((level - w.zero(column, k)) * w.scale(column, k));
      }
    }
  }
};

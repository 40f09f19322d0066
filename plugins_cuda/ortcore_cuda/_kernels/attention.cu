// Attention without a matrix of scores: a warp takes one query, and the block's warps share each
// tile of 32 keys and values. The softmax is kept as a running maximum and sum.

struct Strides {
  i64 batch, head, row;

  __device__ i64 at(i64 b, i64 h, i64 r) const { return b * batch + h * head + r * row; }
};

// Heads have at most kWarp * kChunks elements.
template <class T, int kChunks>
struct Attention {
  const T *q, *k, *v, *mask;
  T* y;
  i64 batch, heads, queries, keys, head_size, value_size, zero_nan;
  double scale;
  Strides q_strides, k_strides, v_strides, y_strides, mask_strides;
  i64 mask_key_stride;

  static constexpr int kQueries = kBlock / kWarp;
  static constexpr int kWidth = kWarp * kChunks;
  // The odd row stride puts a column's elements in different banks.
  using Tile = float[kWarp][kWidth + 1];

  __device__ void run() const {
    const i64 groups = (queries + kQueries - 1) / kQueries;
    for (i64 item = blockIdx.x; item < batch * heads * groups; item += gridDim.x) {
      const i64 query = item % groups * kQueries + threadIdx.x / kWarp;
      attend(item / groups / heads, item / groups % heads, query);
    }
  }

  __device__ static void fetch(Tile& tile, const T* source, i64 stride, int rows, int size) {
    __syncthreads();
    for (int row = threadIdx.x / kWarp; row < kWarp; row += kQueries) {
      for (int column = threadIdx.x % kWarp; column < kWidth; column += kWarp) {
        const bool inside = row < rows && column < size;
        tile[row][column] = inside ? widen(source[row * stride + column]) : 0.0f;
      }
    }
    __syncthreads();
  }

  __device__ void attend(i64 b, i64 h, i64 query) const {
    __shared__ Tile tile;
    __shared__ float own[kQueries][kWidth];
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    // A warp past the last query repeats it, since it must still come to every barrier.
    const i64 row = smaller(query, queries - 1);
    for (int column = lane; column < kWidth; column += kWarp) {
      own[warp][column] = column < head_size ? widen(q[q_strides.at(b, h, row) + column]) : 0.0f;
    }
    float most = -infinity(), sum = 0, result[kChunks] = {};
    for (i64 first = 0; first < keys; first += kWarp) {
      const int count = int(smaller(i64(kWarp), keys - first));
      fetch(tile, k + k_strides.at(b, h, first), k_strides.row, count, int(head_size));
      float score = -infinity();
      if (lane < count) {
        float product = 0;
#pragma unroll 8
        for (int i = 0; i < kWidth; ++i) product = fmaf(own[warp][i], tile[lane][i], product);
        score = product * float(scale);
        const i64 at = mask_strides.at(b, h, row) + (first + lane) * mask_key_stride;
        if (mask) score += widen(mask[at]);
      }
      const float raised = larger(most, Team<kWarp>::reduce(score, Larger()));
      const float origin = raised == -infinity() ? 0.0f : raised;
      const float weight = expf(score - origin), decay = expf(most - origin);
      most = raised;
      sum = sum * decay + Team<kWarp>::reduce(weight, Plus());

      fetch(tile, v + v_strides.at(b, h, first), v_strides.row, count, int(value_size));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) result[chunk] *= decay;
      for (int key = 0; key < count; ++key) {
        const float share = __shfl_sync(kWholeWarp, weight, key);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          result[chunk] = fmaf(share, tile[key][chunk * kWarp + lane], result[chunk]);
        }
      }
    }
    const bool zero = keys == 0 || (zero_nan && !(sum > 0));
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = chunk * kWarp + lane;
      if (query < queries && column < value_size) {
        y[y_strides.at(b, h, query) + column] = T(zero ? 0.0f : result[chunk] / sum);
      }
    }
  }
};

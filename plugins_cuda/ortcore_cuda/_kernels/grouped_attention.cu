// GroupQueryAttention. The lengths are read here, so one captured graph serves every step. They
// are data: a sequence whose length is out of range is reported, and its cache is not written.

// A cache is [batch, shared, capacity, size]. A step has `tokens` queries and `added` new keys,
// which is the same number or none.
struct Sequences {
  i64 batch, heads, shared, size, tokens, added, capacity, total;

  __device__ bool is_valid(i64 length) const { return length > 0 && length <= total; }
  // Only a first prompt can be padded beyond its length, and its tokens then start at 0.
  __device__ static i64 before(i64 length, i64 count) { return larger(length - count, i64(0)); }
  __device__ i64 row(i64 item, i64 head, i64 token) const {
    return ((item * shared + head) * capacity + token) * size;
  }
};

// Starts a cache that is not updated in place. One that grows is zero after its last token.
template <class T>
struct CarryCache {
  const T* past;
  const int* lasts;
  T* present;
  Sequences s;
  i64 past_capacity;

  __device__ void run() const {
    const i64 width = s.capacity * s.size, past_width = past_capacity * s.size;
    for (i64 i = Thread::first(); i < s.batch * s.shared * width; i += Thread::step()) {
      const i64 head = i / width, within = i % width;
      const i64 kept = s.before(i64(lasts[head / s.shared]) + 1, s.added);
      const i64 rows = past_capacity == s.capacity ? past_capacity : smaller(kept, past_capacity);
      present[i] = within < rows * s.size ? past[head * past_width + within] : T(0.0f);
    }
  }
};

// Rotates the queries and keys, and writes the keys and values to the caches. A warp takes one
// head of one token. If q, k and v are packed in one tensor, they have one address and `starts`.
template <class T>
struct AppendTokens {
  const T *q, *k, *v, *cosines, *sines;
  const int* lasts;
  const i64* positions;
  float* queries;
  T *keys, *values;
  Reporter reporter;
  Sequences s;
  i64 q_width, kv_width, k_start, v_start, angles, table_rows, interleaved;

  __device__ void run() const {
    using Warp = Team<kWarp>;
    const i64 parts = s.heads + (s.added ? 2 * s.shared : 0);
    for (i64 i = Warp::first(); i < s.batch * s.tokens * parts; i += Warp::step()) {
      const i64 at = i / parts, item = at / s.tokens, token = at % s.tokens, part = i % parts;
      const i64 length = i64(lasts[item]) + 1;
      if (!s.is_valid(length)) continue;
      const i64 slot = s.before(length, s.tokens) + token;
      // For a first prompt, only the first of the positions is read.
      const i64 position = !positions            ? slot
                           : s.tokens == s.total ? i64(u64(positions[0]) + u64(token))
                                                 : positions[at];
      if (cosines && (position < 0 || position >= table_rows)) {
        reporter.report(position, table_rows);
        continue;
      }
      const i64 head = (part - s.heads) % s.shared;
      for (i64 j = Warp::lane(); j < s.size; j += kWarp) {
        if (part < s.heads) {
          const T* source = q + at * q_width + part * s.size;
          queries[(at * s.heads + part) * s.size + j] = rotated(source, j, position);
        } else if (part < s.heads + s.shared) {
          const T* source = k + k_start + at * kv_width + head * s.size;
          keys[s.row(item, head, slot) + j] = T(rotated(source, j, position));
        } else {
          values[s.row(item, head, slot) + j] = v[v_start + at * kv_width + head * s.size + j];
        }
      }
    }
  }

  __device__ float rotated(const T* x, i64 j, i64 position) const {
    if (j >= 2 * angles) return widen(x[j]);
    const bool is_first = interleaved ? j % 2 == 0 : j < angles;
    const i64 apart = interleaved ? 1 : angles;
    const i64 angle = position * angles + (interleaved ? j / 2 : is_first ? j : j - angles);
    const float other = is_first ? -widen(x[j + apart]) : widen(x[j - apart]);
    return widen(x[j]) * widen(cosines[angle]) + other * widen(sines[angle]);
  }
};

// A block takes one head of one query. Its warps take 32 keys at a time in turn, each keeping a
// running softmax, and are combined at the end. Heads have at most kWarp * kChunks elements.
template <class T, int kChunks>
struct AttendToCache {
  const float* queries;
  const T *keys, *values, *sinks;
  const int* lasts;
  T* y;
  Reporter reporter;
  Sequences s;
  i64 causal, window, smooth;
  double scale, softcap;

  static constexpr int kWarps = kBlock / kWarp;

  __device__ void run() const {
    for (i64 i = blockIdx.x; i < s.batch * s.tokens * s.heads; i += gridDim.x) {
      const i64 head = i % s.heads, token = i / s.heads % s.tokens, item = i / s.heads / s.tokens;
      const i64 length = i64(lasts[item]) + 1, slot = s.before(length, s.tokens) + token;
      i64 end = causal ? smaller(slot + 1, length) : length;
      if (!s.is_valid(length)) {
        if (threadIdx.x == 0) reporter.report(length - 1, s.total);
        end = 0;
      }
      const i64 start = window > 0 ? s.before(slot + 1, window) : 0;
      attend(i * s.size, s.row(item, head / (s.heads / s.shared), 0), head, start, end);
    }
  }

  // Every thread of the block has the same arguments.
  __device__ void attend(i64 at, i64 cache, i64 head, i64 start, i64 end) const {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    float query[kChunks], result[kChunks] = {}, most = -infinity(), sum = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      query[chunk] = element(queries + at, chunk * kWarp + lane);
    }
    for (i64 first = start + warp * kWarp; first < end; first += kBlock) {
      const int count = int(smaller(i64(kWarp), end - first));
      float score = -infinity();
#pragma unroll 4
      for (int key = 0; key < count; ++key) {
        const T* source = keys + cache + (first + key) * s.size;
        float product = 0;
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          product = fmaf(query[chunk], element(source, chunk * kWarp + lane), product);
        }
        product = Team<kWarp>::reduce(product, Plus());
        if (lane == key) score = product * float(scale);
      }
      if (softcap > 0 && lane < count) score = float(softcap) * tanhf(score / float(softcap));
      const float raised = larger(most, Team<kWarp>::reduce(score, Larger()));
      const float weight = share(score, raised), decay = share(most, raised);
      most = raised;
      sum = sum * decay + Team<kWarp>::reduce(weight, Plus());
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) result[chunk] *= decay;
#pragma unroll 4
      for (int key = 0; key < count; ++key) {
        const T* source = values + cache + (first + key) * s.size;
        const float factor = __shfl_sync(kWholeWarp, weight, key);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          result[chunk] = fmaf(factor, element(source, chunk * kWarp + lane), result[chunk]);
        }
      }
    }

    // A sink only adds to the softmax's denominator.
    const float sink = sinks ? widen(sinks[head]) : smooth ? 0.0f : -infinity();
    const float highest = larger(sink, Team<kBlock>::reduce(most, Larger()));
    const float decay = share(most, highest);
    sum = Team<kBlock>::reduce(lane == 0 ? sum * decay : 0.0f, Plus()) + share(sink, highest);
    // The barriers in those reductions also wait for the last query's readers of this.
    __shared__ float partial[kWarps][kChunks * kWarp];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      partial[warp][chunk * kWarp + lane] = result[chunk] * decay;
    }
    __syncthreads();
    for (int column = threadIdx.x; column < s.size; column += kBlock) {
      float total = 0;
      for (int other = 0; other < kWarps; ++other) total += partial[other][column];
      y[at + column] = T(sum == 0 ? 0.0f : total / sum);
    }
  }

  template <class Element>
  __device__ float element(const Element* row, int column) const {
    return column < s.size ? widen(row[column]) : 0.0f;
  }

  __device__ static float share(float score, float most) {
    return expf(score - (most == -infinity() ? 0.0f : most));
  }
};

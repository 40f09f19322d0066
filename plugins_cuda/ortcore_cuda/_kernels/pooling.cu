// Pools [outer, depth, height, width, inner]: channels are in `outer`, or last, in `inner`.

struct PoolAxis {
  i64 size, outputs, kernel, stride, dilation, before;

  __device__ i64 source(i64 output, i64 tap) const {
    const i64 index = output * stride - before + tap * dilation;
    return index < size ? index : -1;
  }
};

template <class T, class Index, bool kAverage>
struct Pool {
  const T* x;
  T* y;
  i64 count, inner, count_padding;
  PoolAxis depth, height, width;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < count; i += Thread::step()) {
      Index rest = Index(i);
      const i64 channel = take(rest, inner), w = take(rest, width.outputs);
      const i64 h = take(rest, height.outputs), d = take(rest, depth.outputs);
      float total = kAverage ? 0.0f : -infinity(), taps = 0;
      for (i64 a = 0; a < depth.kernel; ++a) {
        const i64 plane = depth.source(d, a);
        for (i64 b = 0; plane >= 0 && b < height.kernel; ++b) {
          const i64 row = height.source(h, b);
          for (i64 c = 0; row >= 0 && c < width.kernel; ++c) {
            const i64 column = width.source(w, c);
            if (column < 0) continue;
            const i64 at = ((rest * depth.size + plane) * height.size + row) * width.size + column;
            const float value = widen(x[at * inner + channel]);
            total = kAverage ? total + value : larger(total, value);
            taps += 1;
          }
        }
      }
      if (count_padding) taps = float(depth.kernel * height.kernel * width.kernel);
      y[i] = T(kAverage ? total / taps : total);
    }
  }

  __device__ static i64 take(Index& rest, i64 size) {
    const Index index = rest % Index(size);
    rest /= Index(size);
    return i64(index);
  }
};

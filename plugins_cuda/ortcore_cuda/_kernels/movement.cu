// Kernels that move elements. T is an unsigned integer of the element's width.

template <class T, class W>
struct Copy {
  const T* x;
  T* y;
  i64 x_start, y_start;
  W walk;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < walk.count; i += Thread::step()) {
      i64 at[2];
      walk.locate(i, at);
      y[y_start + at[1]] = x[x_start + at[0]];
    }
  }
};

template <class T>
struct Fill {
  T* y;
  i64 count, bits;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < count; i += Thread::step()) y[i] = T(bits);
  }
};

// The walk's operands are x, without the gathered axis, and the indices.
template <class T, class Index, class W>
struct Gather {
  const T* x;
  const Index* indices;
  T* y;
  Reporter reporter;
  i64 size, stride;
  W walk;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < walk.count; i += Thread::step()) {
      i64 at[2];
      walk.locate(i, at);
      const i64 index = indices[at[1]];
      if (index < -size || index >= size) {
        reporter.report(index, size);
        y[i] = 0;
      } else {
        y[i] = x[at[0] + (index < 0 ? index + size : index) * stride];
      }
    }
  }
};

// For each axis in turn, `table` has the offset in x of each output index, or -1 for padding.
template <class T, int kRank>
struct Lookup {
  const T* x;
  const T* filler;
  const i64* table;
  T* y;
  i64 count;
  i64 sizes[kRank], starts[kRank];

  __device__ void run() const {
    for (i64 i = Thread::first(); i < count; i += Thread::step()) {
      i64 rest = i, at = 0;
      bool inside = true;
#pragma unroll
      for (int axis = kRank - 1; axis >= 0; --axis) {
        const i64 offset = table[starts[axis] + rest % sizes[axis]];
        rest /= sizes[axis];
        inside = inside && offset >= 0;
        at += offset;
      }
      y[i] = inside ? x[at] : filler ? *filler : T(0);
    }
  }
};

template <class T>
struct Triangle {
  const T* x;
  T* y;
  i64 count, rows, columns, diagonal, upper;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < count; i += Thread::step()) {
      const i64 above = i % columns - i / columns % rows;
      y[i] = (upper ? above >= diagonal : above <= diagonal) ? x[i] : T(0);
    }
  }
};

// Here T is the element's own type, and Number is i64 or double.
template <class T, class Number>
struct Range {
  T* y;
  i64 count;
  Number start, delta;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < count; i += Thread::step()) y[i] = T(start + i * delta);
  }
};

// Matmuls of the types that cuBLASLt is not used for. A thread computes one element. The walk's
// operands are the start of its row in a, and of its column in b.

template <class T, class Value, class W>
struct PlainMatmul {
  const T *a, *b;
  T* y;
  i64 depth, columns;
  W walk;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < walk.count; i += Thread::step()) {
      i64 at[2];
      walk.locate(i, at);
      Value total = 0;
      for (i64 k = 0; k < depth; ++k) total += Value(a[at[0] + k]) * Value(b[at[1] + k * columns]);
      y[i] = T(total);
    }
  }
};

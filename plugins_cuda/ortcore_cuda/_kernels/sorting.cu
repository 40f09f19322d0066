// A stable merge sort along one axis, and the operators built on it. Threads never communicate
// within a launch, so the results do not depend on their order.

// A NaN is the largest value, as in NumPy.
struct Ascending {
  template <class T>
  __device__ static bool before(T a, T b, i64) {
    return a < b || (a == a && b != b);
  }
};

struct Descending {
  template <class T>
  __device__ static bool before(T a, T b, i64) {
    return Ascending::before(b, a, 0);
  }
};

// Orders indices by the position that they name on an axis of `size` elements.
struct ByPosition {
  __device__ static i64 position(i64 index, i64 size) { return index < 0 ? index + size : index; }
  __device__ static bool before(i64 a, i64 b, i64 size) {
    return position(a, size) < position(b, size);
  }
};

// The rows of a dense tensor along one axis. For each row, `order` lists `length` positions in it.
// Without it, the rows are in their original order.
template <class T>
struct SortedRows {
  const T* x;
  const i64* order;
  i64 count, length, stride;

  __device__ i64 position(i64 row, i64 rank) const {
    return order ? order[row * length + rank] : rank;
  }
  __device__ i64 offset(i64 row, i64 position, i64 size) const {
    return (row / stride * size + position) * stride + row % stride;
  }
  __device__ T at(i64 row, i64 position) const { return x[offset(row, position, length)]; }
};

// Merges neighbouring sorted runs of `width`, of which only the first `keep` entries matter. An
// entry's new rank is its rank in its own run, plus its rank in the other by binary search.
template <class T, class Order>
struct Merge {
  i64* merged;
  SortedRows<T> rows;
  i64 width, keep, size;

  __device__ void run() const {
    const i64 runs = (rows.length + width - 1) / width, held = smaller(width, keep);
    for (i64 i = Thread::first(); i < rows.count * runs * held; i += Thread::step()) {
      const i64 row = i / held / runs, own = i / held % runs, rank = i % held;
      if (own * width + rank >= rows.length) continue;
      const i64 position = rows.position(row, own * width + rank), other = (own ^ 1) * width;
      const auto value = widen(rows.at(row, position));
      i64 low = 0, high = smaller(held, rows.length - other);
      while (low < high) {
        const i64 middle = (low + high) / 2;
        const auto rival = widen(rows.at(row, rows.position(row, other + middle)));
        // A tie goes to the earlier run.
        if (own % 2 ? !Order::before(value, rival, size) : Order::before(rival, value, size)) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      if (rank + low < keep) merged[row * rows.length + (own & ~1) * width + rank + low] = position;
    }
  }
};

template <class T>
struct TakeFirst {
  T* values;
  i64* indices;
  SortedRows<T> rows;
  i64 keep;

  __device__ void run() const {
    for (i64 i = Thread::first(); i < rows.count * keep; i += Thread::step()) {
      const i64 row = i / keep, position = rows.position(row, i % keep);
      const i64 at = rows.offset(row, i % keep, keep);
      if (values) values[at] = rows.at(row, position);
      if (indices) indices[at] = position;
    }
  }
};

struct Second {
  template <class T>
  __device__ T operator()(T, T b) const {
    return b;
  }
};

// The indices are sorted, so the updates of one element are neighbours. The thread of the first
// applies them all, in their original order. `targets` gives each row's start in y.
template <class T, class Value, class Index, class Combine, class Targets>
struct Scatter {
  T* y;
  const T* updates;
  const Index* indices;
  const i64* order;
  Reporter reporter;
  i64 length, stride, size, y_stride, mean;
  Targets targets;

  __device__ void run() const {
    const SortedRows<Index> rows{indices, order, targets.count, length, stride};
    for (i64 i = Thread::first(); i < rows.count * length; i += Thread::step()) {
      const i64 row = i % rows.count, first = i / rows.count;
      const auto index = [&](i64 rank) { return i64(rows.at(row, rows.position(row, rank))); };
      const i64 target = ByPosition::position(index(first), size);
      if (target < 0 || target >= size) {
        reporter.report(index(first), size);
        continue;
      }
      if (first > 0 && ByPosition::position(index(first - 1), size) == target) continue;
      i64 start[1], rank = first;
      targets.locate(row, start);
      T& element = y[start[0] + target * y_stride];
      Value total = widen(element);
      for (; rank < length && ByPosition::position(index(rank), size) == target; ++rank) {
        const i64 at = rows.offset(row, rows.position(row, rank), length);
        total = Combine()(total, Value(widen(updates[at])));
      }
      element = T(mean ? total / Value(rank - first + 1) : total);
    }
  }
};

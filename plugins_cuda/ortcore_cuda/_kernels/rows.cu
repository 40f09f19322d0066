// Kernels in which a team of threads processes each row. `Rows` iterates over the rows.

template <class T, int kLanes, bool kLog, class Rows>
struct Softmax {
  const T* x;
  T* y;
  i64 length, stride;
  Rows rows;

  __device__ void run() const {
    using Row = Team<kLanes>;
    for (i64 row = Row::first(); row < rows.count; row += Row::step()) {
      i64 at[1];
      rows.locate(row, at);
      const T* source = x + at[0];
      float most = -infinity(), sum = 0, ties = 0;
      for (i64 j = Row::lane(); j < length; j += kLanes) {
        most = larger(most, widen(source[j * stride]));
      }
      most = Row::reduce(most, Larger());
      // With one largest term left out of the sum, log1p keeps the digits of a result near zero.
      for (i64 j = Row::lane(); j < length; j += kLanes) {
        const float shifted = widen(source[j * stride]) - most;
        if (kLog && shifted == 0) {
          ties += 1;
        } else {
          sum += expf(shifted);
        }
      }
      sum = Row::reduce(sum, Plus());
      if constexpr (kLog) sum = log1pf(sum + (Row::reduce(ties, Plus()) - 1));
      for (i64 j = Row::lane(); j < length; j += kLanes) {
        const float shifted = widen(source[j * stride]) - most;
        y[at[0] + j * stride] = T(kLog ? shifted - sum : expf(shifted) / sum);
      }
    }
  }
};

// Rows are contiguous. The operands of `parameters`, over all elements, are the scale and bias.
template <class T, class Scale, int kLanes, bool kCentred, class Parameters>
struct Normalize {
  const T* x;
  const Scale* scale;
  const Scale* bias;
  Scale* y;
  i64 rows, length;
  double epsilon;
  Parameters parameters;

  __device__ void run() const {
    using Row = Team<kLanes>;
    for (i64 row = Row::first(); row < rows; row += Row::step()) {
      const T* source = x + row * length;
      // The first element is subtracted before summing, so that a large offset costs no precision.
      const float origin = kCentred ? widen(source[0]) : 0.0f;
      float mean = 0, power = 0;
      if constexpr (kCentred) {
        for (i64 j = Row::lane(); j < length; j += kLanes) mean += widen(source[j]) - origin;
        mean = Row::reduce(mean, Plus()) / float(length);
      }
      for (i64 j = Row::lane(); j < length; j += kLanes) {
        const float centred = widen(source[j]) - origin - mean;
        power += centred * centred;
      }
      const float factor = 1 / sqrtf(Row::reduce(power, Plus()) / float(length) + float(epsilon));
      for (i64 j = Row::lane(); j < length; j += kLanes) {
        i64 at[2];
        parameters.locate(row * length + j, at);
        const float scaled = (widen(source[j]) - origin - mean) * factor * widen(scale[at[0]]);
        y[row * length + j] = Scale(bias ? scaled + widen(bias[at[1]]) : scaled);
      }
    }
  }
};

// `Rule` has the accumulator's type `Value`, `Combine`, start(), map(x) and finish(x, count).
template <class T, class Rule, int kLanes, class Rows, class Items>
struct Reduce {
  const T* x;
  T* y;
  Rows rows;
  Items items;

  __device__ void run() const {
    using Row = Team<kLanes>;
    const typename Rule::Combine combine{};
    for (i64 row = Row::first(); row < rows.count; row += Row::step()) {
      i64 start[1], at[1];
      rows.locate(row, start);
      typename Rule::Value total = Rule::start();
      for (i64 j = Row::lane(); j < items.count; j += kLanes) {
        items.locate(j, at);
        total = combine(total, Rule::map(widen(x[start[0] + at[0]])));
      }
      total = Row::reduce(total, combine);
      if (Row::lane() == 0) y[row] = T(Rule::finish(total, items.count));
    }
  }
};

// A NaN counts as the best, as in NumPy.
template <class T, class Value, class Combine, int kLanes, class Rows>
struct ArgBest {
  const T* x;
  i64* y;
  i64 length, stride, last;
  Rows rows;

  __device__ void run() const {
    using Row = Team<kLanes>;
    for (i64 row = Row::first(); row < rows.count; row += Row::step()) {
      i64 at[1];
      rows.locate(row, at);
      const T* source = x + at[0];
      Value best = widen(source[0]);
      for (i64 j = Row::lane(); j < length; j += kLanes) {
        best = Combine()(best, Value(widen(source[j * stride])));
      }
      best = Row::reduce(best, Combine());
      i64 rank = length;
      for (i64 j = Row::lane(); j < length; j += kLanes) {
        const Value value = widen(source[j * stride]);
        if (value == best || value != value) rank = smaller(rank, last ? length - 1 - j : j);
      }
      rank = Row::reduce(rank, Smaller());
      if (Row::lane() == 0) y[row] = last ? length - 1 - rank : rank;
    }
  }
};

template <class T, class Value, class Rows>
struct CumSum {
  const T* x;
  T* y;
  i64 length, stride, exclusive, reverse;
  Rows rows;

  __device__ void run() const {
    for (i64 row = Thread::first(); row < rows.count; row += Thread::step()) {
      i64 start[1];
      rows.locate(row, start);
      Value total = 0;
      for (i64 j = 0; j < length; ++j) {
        const i64 at = start[0] + (reverse ? length - 1 - j : j) * stride;
        const Value before = total;
        total += widen(x[at]);
        y[at] = T(exclusive ? before : total);
      }
    }
  }
};

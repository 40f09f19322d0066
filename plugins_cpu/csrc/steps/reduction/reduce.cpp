// The Reduce operators. Float sums are kept in float64, and no result depends on the threads.
#include <algorithm>
#include <cmath>
#include <concepts>

#include "engine/arithmetic.h"
#include "engine/step.h"
#include "engine/strided.h"
#include "kernels/elementwise.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// A reducer has a `Total` that starts as `kEmpty`, takes in `of(x)` by `merge`, and is `finish`ed.
template <typename T>
struct Sum {
  using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  static constexpr Total kEmpty = 0;
  static Total of(T x) { return Total(x); }
  static Total merge(Total a, Total b) { return a + b; }
  static T finish(Total total, int64_t) { return T(total); }
  static Total of_run(const T* x, int64_t count)
    requires std::is_same_v<T, float>
  {
    return elementwise_kernels().sum(x, count);
  }
  // Widening costs more than adding, so a column is widened once for each eight rows.
  static Total of_eight(const T* x, int64_t stride)
    requires std::is_same_v<T, float>
  {
    const auto pair = [=](int row) { return x[row * stride] + x[(row + 1) * stride]; };
    return (pair(0) + pair(2)) + (pair(4) + pair(6));
  }
};

template <typename T>
struct Mean : Sum<T> {
  static T finish(double total, int64_t count) { return T(total / double(count)); }
};

// A mean of integers always fits their type, so its sum must not wrap around.
template <std::integral T>
struct Mean<T> {
  using Total = __int128;
  static constexpr Total kEmpty = 0;
  static Total of(T x) { return x; }
  static Total merge(Total a, Total b) { return a + b; }
  static T finish(Total total, int64_t count) { return count ? T(total / count) : 0; }
};

template <typename T>
struct LogSum : Sum<T> {
  static T finish(double total, int64_t) { return T(std::log(total)); }
};

template <typename T>
struct SumSquare : Sum<T> {
  using Total = typename Sum<T>::Total;
  static Total of(T x) { return Total(x) * Total(x); }
  static void of_run() = delete;
  static void of_eight() = delete;
};

template <typename T>
struct L2 : SumSquare<T> {
  static T finish(double total, int64_t) { return T(std::sqrt(total)); }
};

template <typename T>
struct L1 : Sum<T> {
  using Total = typename Sum<T>::Total;
  static Total of(T x) { return x < T(0) ? 0 - Total(x) : Total(x); }
  static void of_run() = delete;
  static void of_eight() = delete;
};

template <typename T>
struct Product : Sum<T> {
  using Total = typename Sum<T>::Total;
  static constexpr Total kEmpty = 1;
  static Total merge(Total a, Total b) { return a * b; }
  static void of_run() = delete;
  static void of_eight() = delete;
};

template <typename T, bool kLargest>
struct Extreme {
  using Total = T;
  using Limits = std::numeric_limits<T>;
  static constexpr T kEmpty = kLargest ? Limits::has_infinity ? -Limits::infinity() : Limits::min()
                              : Limits::has_infinity ? Limits::infinity()
                                                     : Limits::max();
  static T of(T x) { return x; }
  static T merge(T a, T b) { return kLargest ? Larger()(a, b) : Smaller()(a, b); }
  static T finish(T total, int64_t) { return total; }
  static T of_run(const T* x, int64_t count)
    requires std::is_same_v<T, float>
  {
    return (kLargest ? elementwise_kernels().max : elementwise_kernels().min)(x, count);
  }
};
template <typename T>
using Max = Extreme<T, true>;
template <typename T>
using Min = Extreme<T, false>;

template <typename T>
struct LogSumExp {
  // The sum is of exp(x - largest), which cannot overflow.
  struct Total {
    double largest, sum;
  };
  static constexpr Total kEmpty = {-INFINITY, 0};
  static Total of(T x) { return {x, 1}; }
  [[gnu::noinline]] static Total merge(Total a, Total b) {
    if (a.largest < b.largest) std::swap(a, b);
    const double scale = a.largest == b.largest ? 1 : std::exp(b.largest - a.largest);
    return {a.largest, a.sum + b.sum * scale};
  }
  static T finish(Total total, int64_t) { return T(total.largest + std::log(total.sum)); }
};

// The input as [outer, length, inner], to be reduced along its middle axis.
struct Problem {
  const std::byte* x;
  std::byte* y;
  int64_t outer, length, inner;
};

constexpr int64_t kRun = 4096;    // Short enough for a float32 sum to stay accurate.
constexpr int64_t kGrain = 8192;  // Elements read.
constexpr int64_t kColumns = 512, kFewestColumns = 64;

template <typename Reducer, typename T>
[[gnu::noinline]] auto reduce_run(const T* x, int64_t count) {
  if constexpr (requires { Reducer::of_run(x, count); }) {
    return Reducer::of_run(x, count);
  } else {
    // The compiler may not reorder float additions, so the vector lanes are written explicitly.
    constexpr int kLanes = std::is_integral_v<T> ? 1 : 8;
    typename Reducer::Total lanes[kLanes], total = Reducer::kEmpty;
    std::fill_n(lanes, kLanes, total);
    for (; count >= kLanes; count -= kLanes, x += kLanes) {
      for (int i = 0; i < kLanes; ++i) lanes[i] = Reducer::merge(lanes[i], Reducer::of(x[i]));
    }
    for (const auto& lane : lanes) total = Reducer::merge(total, lane);
    for (; count > 0; --count) total = Reducer::merge(total, Reducer::of(*x++));
    return total;
  }
}

template <typename Reducer, typename T>
void reduce_rows(Call& call, const T* x, T* y, int64_t rows, int64_t length) {
  if (length <= kRun) {
    return parallel_for(call.threads(), rows, kGrain / (length + 1), [=](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        y[row] = Reducer::finish(reduce_run<Reducer>(x + row * length, length), length);
      }
    });
  }
  const int64_t runs = (length + kRun - 1) / kRun;
  auto* totals = call.scratch<typename Reducer::Total>(rows * runs);
  parallel_for(call.threads(), rows * runs, kGrain / kRun, [=](int64_t index, int64_t end) {
    for (; index < end; ++index) {
      const int64_t start = index % runs * kRun;
      totals[index] =
          reduce_run<Reducer>(x + index / runs * length + start, std::min(kRun, length - start));
    }
  });
  for (int64_t row = 0; row < rows; ++row) {
    auto total = Reducer::kEmpty;
    for (int64_t run = 0; run < runs; ++run) total = Reducer::merge(total, *totals++);
    y[row] = Reducer::finish(total, length);
  }
}

template <typename Reducer, typename T>
void reduce(Call& call, const Problem& problem) {
  const T* x = reinterpret_cast<const T*>(problem.x);
  T* y = reinterpret_cast<T*>(problem.y);
  const int64_t length = problem.length, inner = problem.inner;
  if (inner == 1) return reduce_rows<Reducer>(call, x, y, problem.outer, length);
  // With few blocks, narrower ones give each thread its share. No column's result changes.
  const int64_t shares = (thread_count(call.threads()) - 1) / problem.outer + 1;
  const int64_t columns = std::clamp((inner / shares + 15) / 16 * 16, kFewestColumns, kColumns);
  const int64_t blocks = (inner + columns - 1) / columns;
  const int64_t grain = kGrain / (length * std::min(inner, columns) + 1) + 1;
  parallel_for(call.threads(), problem.outer * blocks, grain, [=](int64_t index, int64_t end) {
    for (; index < end; ++index) {
      const int64_t outer = index / blocks, first = index % blocks * columns;
      const int64_t count = std::min(columns, inner - first), last = (outer + 1) * length;
      typename Reducer::Total totals[kColumns];
      std::fill_n(totals, count, Reducer::kEmpty);
      int64_t row = outer * length;
      if constexpr (requires { Reducer::of_eight(x, inner); }) {
        for (; row + 8 <= last; row += 8) {
          const T* from = x + row * inner + first;
          for (int64_t i = 0; i < count; ++i) totals[i] += Reducer::of_eight(from + i, inner);
        }
      }
      for (; row < last; ++row) {
        const T* from = x + row * inner + first;
        for (int64_t i = 0; i < count; ++i) {
          totals[i] = Reducer::merge(totals[i], Reducer::of(from[i]));
        }
      }
      T* to = y + outer * inner + first;
      for (int64_t i = 0; i < count; ++i) to[i] = Reducer::finish(totals[i], length);
    }
  });
}

class Reduction : public Step {
 public:
  explicit Reduction(const Attributes& attributes)
      : keep_(attributes.integer("keepdims", 1)), noop_(attributes.flag("noop_with_empty_axes")) {}

 protected:
  [[gnu::noinline]] Problem pose(Call& call) const {
    const Slot* x = &call.input_in_any_layout(0);
    const size_t rank = x->rank();
    const Shape axes = call.has_input(1) ? call.input(1).integers() : Shape();
    Shape reduced(rank, axes.empty() && !noop_), shape;
    for (int64_t axis : axes) {
      // A scalar may be reduced along axis 0 or -1, as in PyTorch and onnxruntime.
      const size_t index = checked_axis(axis, std::max<size_t>(rank, 1));
      if (rank) reduced[index] = true;
    }
    for (size_t axis = 0; axis < rank; ++axis) {
      if (keep_ || !reduced[axis]) shape.push_back(reduced[axis] ? 1 : x->shape[axis]);
    }
    Slot& y = call.output(0, x->type, shape);

    // Channels-last data is reduced where it lies, if the axes that are kept stay in order.
    Shape sizes = x->shape;
    if (x->layout == Layout::ChannelsLast && rank > 2 &&
        (reduced[1] || std::count(&reduced[2], reduced.end(), 0) == 0)) {
      for (Shape* list : {&sizes, &reduced}) std::rotate(&(*list)[1], &(*list)[2], list->end());
    } else {
      x = &call.input(0);
    }
    Problem problem{x->bytes, y.bytes, 1, 1, 1};
    bool adjacent = true;
    for (size_t axis = 0; axis < rank; ++axis) {
      if (reduced[axis] && sizes[axis] != 1) adjacent &= problem.inner == 1;
      (reduced[axis]         ? problem.length
       : problem.length == 1 ? problem.outer
                             : problem.inner) *= sizes[axis];
    }
    if (adjacent && x->size) return problem;
    return {with_reduced_axes_last(call, *x, sizes, reduced), y.bytes, y.size, problem.length, 1};
  }

 private:
  static const std::byte* with_reduced_axes_last(Call& call, const Slot& x, const Shape& sizes,
                                                 const Shape& reduced) {
    const Shape from = strides_of(sizes);
    Shape shape, strides;
    for (int64_t wanted : {0, 1}) {
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        if (reduced[axis] != wanted) continue;
        shape.push_back(sizes[axis]);
        strides.push_back(from[axis]);
      }
    }
    Slot& moved = call.temporary(x.type, shape);
    gather_strided(moved.bytes, x.bytes, x.width(), shape, strides, call.threads());
    return moved.bytes;
  }

  bool keep_, noop_;
};

template <template <typename> typename Reducer, auto kTypes>
class Reduce final : public Reduction {
 public:
  using Reduction::Reduction;

  void run(Call& call) const override {
    dispatch(kTypes, call.input_as_is(0).type,
             [&]<typename T>(T) { reduce<Reducer<T>, T>(call, pose(call)); });
  }
};

constexpr auto kWide = kFloats + Types<int32_t, int64_t, uint32_t, uint64_t>();
constexpr auto kOrdered = kWide + Types<int8_t, uint8_t>();

const Registration kReductions[] = {
    {"ReduceSum", make<Reduce<Sum, kWide>>},
    {"ReduceMean", make<Reduce<Mean, kWide>>},
    {"ReduceProd", make<Reduce<Product, kWide>>},
    {"ReduceSumSquare", make<Reduce<SumSquare, kWide>>},
    {"ReduceL1", make<Reduce<L1, kWide>>},
    {"ReduceL2", make<Reduce<L2, kFloats>>},
    {"ReduceLogSum", make<Reduce<LogSum, kFloats>>},
    {"ReduceLogSumExp", make<Reduce<LogSumExp, kFloats>>},
    {"ReduceMax", make<Reduce<Max, kOrdered>>},
    {"ReduceMin", make<Reduce<Min, kOrdered>>},
};

}  // namespace
}  // namespace ortcore::cpu

// ArgMax, ArgMin, CumSum and CumProd: each walks the lines along one axis.
#include <algorithm>
#include <bit>

#include "engine/arithmetic.h"
#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kColumns = 128;

// Calls `visit(outer, first, count)` for groups of neighbouring lines of a tensor with elements.
template <typename Visit>
void for_lines(Call& call, const Slot& x, size_t axis, const Visit& visit) {
  constexpr int64_t kGrain = 8192;
  const int64_t inner = product(x.shape.from(axis + 1)), blocks = (inner + kColumns - 1) / kColumns;
  const int64_t grain = kGrain / (x.shape[axis] * std::min(inner, kColumns)) + 1;
  const int64_t count = product(x.shape.first(axis)) * blocks;
  parallel_for(call.threads(), count, grain, [&](int64_t index, int64_t end) {
    for (; index < end; ++index) {
      const int64_t first = index % blocks * kColumns;
      visit(index / blocks, first, std::min(kColumns, inner - first));
    }
  });
}

// As in NumPy, NaN is both the largest and the smallest.
template <bool kLargest>
class ArgExtreme final : public Step {
 public:
  explicit ArgExtreme(const Attributes& attributes)
      : axis_(attributes.integer("axis", 0)),
        keep_(attributes.integer("keepdims", 1)),
        last_(attributes.flag("select_last_index")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() == 0 && (axis_ == 0 || axis_ == -1)) {  // As for the other reductions.
      *call.output(0, ElementType::Int64, x.shape).data<int64_t>() = 0;
      return;
    }
    const size_t axis = checked_axis(axis_, x.rank());
    Shape shape(x.shape.first(axis));
    if (keep_) shape.push_back(1);
    shape.append(x.shape.from(axis + 1));
    Slot& y = call.output(0, ElementType::Int64, shape);
    if (y.size == 0) return;
    if (x.size == 0) refuse("axis ", axis, " has no element to choose");
    const int64_t length = x.shape[axis], inner = product(x.shape.from(axis + 1));
    const int64_t start = last_ ? length - 1 : 0, step = last_ ? -1 : 1;
    dispatch(kNumbers, x.type, [&]<typename T>(T) {
      for_lines(call, x, axis, [&](int64_t outer, int64_t first, int64_t count) {
        if constexpr (std::is_same_v<T, float>) {
          if (count > 1 && length <= INT32_MAX) {
            return find_across(x.data<T>() + outer * length * inner + first, inner, length, start,
                               step, count, y.data<int64_t>() + outer * inner + first);
          }
        }
        for (int64_t column = first; column < first + count; ++column) {
          const T* line = x.data<T>() + outer * length * inner + column;
          y.data<int64_t>()[outer * inner + column] = find(line, inner, length, start, step);
        }
      });
    });
  }

 private:
  template <typename T>
  static int64_t find(const T* line, int64_t stride, int64_t length, int64_t index, int64_t step) {
    int64_t found = index;
    T best = line[index * stride];
    for (; length--; index += step) {
      const T value = line[index * stride];
      if (kLargest ? value <= best : value >= best) [[likely]] {
        continue;
      }
      if (value != value) return index;
      best = value;
      found = index;
    }
    return found;
  }

  // The same for `count` neighbouring lines at once, in a form that vectorises.
  static void find_across(const float* lines, int64_t stride, int64_t length, int64_t index,
                          int64_t step, int64_t count, int64_t* results) {
    float best[kColumns];
    int32_t found[kColumns];
    std::copy_n(lines + index * stride, count, best);
    std::fill_n(found, count, index);
    for (; length--; index += step) {
      for (int64_t i = 0; i < count; ++i) {
        const float value = lines[index * stride + i], old = best[i];
        const int32_t wins = -(!(kLargest ? value <= old : value >= old) & (old == old));
        found[i] = (int32_t(index) & wins) | (found[i] & ~wins);
        best[i] = std::bit_cast<float>((std::bit_cast<int32_t>(value) & wins) |
                                       (std::bit_cast<int32_t>(old) & ~wins));
      }
    }
    std::copy_n(found, count, results);
  }

  int64_t axis_;
  bool keep_, last_;
};

template <typename Function, int kEmpty>
class Cumulative final : public Step {
 public:
  explicit Cumulative(const Attributes& attributes)
      : exclusive_(attributes.flag("exclusive")), reverse_(attributes.flag("reverse")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const size_t axis = checked_axis(call.input(1).integer(), x.rank());
    Slot& y = call.output_over({&x}, 0, x.type, x.shape);
    if (y.size == 0) return;
    const int64_t length = x.shape[axis], inner = product(x.shape.from(axis + 1));
    dispatch(kFloats + Types<int32_t, int64_t, uint32_t, uint64_t>(), x.type, [&]<typename T>(T) {
      using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
      const T* from = x.data<T>();
      T* to = y.data<T>();
      for_lines(call, x, axis, [&](int64_t outer, int64_t first, int64_t count) {
        Total totals[kColumns];
        std::fill_n(totals, count, kEmpty);
        for (int64_t row = 0; row < length; ++row) {
          const int64_t at = (outer * length + (reverse_ ? length - 1 - row : row)) * inner + first;
          for (int64_t i = 0; i < count; ++i) {
            const Total before = totals[i];
            totals[i] = Function()(before, Total(from[at + i]));
            to[at + i] = T(exclusive_ ? before : totals[i]);
          }
        }
      });
    });
  }

 private:
  bool exclusive_, reverse_;
};

const Registration kArgMax("ArgMax", make<ArgExtreme<true>>);
const Registration kArgMin("ArgMin", make<ArgExtreme<false>>);
const Registration kCumSum("CumSum", make<Cumulative<Plus, 0>>);
const Registration kCumProd("CumProd", make<Cumulative<Times, 1>>);

}  // namespace
}  // namespace ortcore::cpu

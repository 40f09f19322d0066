// The gathers and scatters. Each first turns its indices into checked offsets.
#include <algorithm>
#include <utility>

#include "engine/arithmetic.h"
#include "engine/step.h"
#include "engine/strided.h"
#include "engine/walk.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr Types<int64_t, int32_t> kIndexTypes;
constexpr int64_t kIndexGrain = 4096;

// Runs of `length` elements of the data, at `offsets`, which together have `shape`.
struct Selection {
  Shape shape;
  int64_t* offsets;
  int64_t count, length;
};

Selection select_along(Call& call, const Slot& data, const Slot& indices, size_t axis) {
  Selection selection{Shape(data.shape.first(axis)), call.scratch<int64_t>(indices.size),
                      indices.size, product(data.shape.from(axis + 1))};
  selection.shape.append(indices.shape);
  selection.shape.append(data.shape.from(axis + 1));
  dispatch(kIndexTypes, indices.type, [&]<typename Index>(Index) {
    const Index* given = indices.data<Index>();
    for (int64_t i = 0; i < indices.size; ++i) {
      selection.offsets[i] = checked_index(given[i], data.shape[axis]) * selection.length;
    }
  });
  return selection;
}

Selection select_elements(Call& call, const Slot& data, const Slot& indices, int64_t given_axis) {
  const size_t axis = checked_axis(given_axis, data.rank());
  bool fits = indices.rank() == data.rank();
  for (size_t other = 0; fits && other < data.rank(); ++other) {
    fits = other == axis || indices.shape[other] <= data.shape[other];
  }
  if (!fits) refuse("indices of shape ", indices.shape, " do not fit data of shape ", data.shape);
  int64_t* offsets = call.scratch<int64_t>(indices.size);
  Shape strides = strides_of(data.shape);
  const int64_t size = data.shape[axis], stride = std::exchange(strides[axis], 0);
  const Walk<1> walk(indices.shape, {strides});
  dispatch(kIndexTypes, indices.type, [&]<typename Index>(Index) {
    const Index* given = indices.data<Index>();
    const int64_t step = walk.steps()[0];
    parallel_for(call.threads(), indices.size, kIndexGrain, [&](int64_t begin, int64_t end) {
      walk.rows(begin, end, [=](int64_t first, int64_t length, const Walk<1>::Offsets& at) {
        for (int64_t i = 0; i < length; ++i) {
          offsets[first + i] = at[0] + i * step + checked_index(given[first + i], size) * stride;
        }
      });
    });
  });
  return {indices.shape, offsets, indices.size, 1};
}

Selection select_slices(Call& call, const Slot& data, const Slot& indices, int64_t batch_rank) {
  if (batch_rank < 0 || batch_rank >= int64_t(indices.rank()) ||
      indices.shape.back() > int64_t(data.rank()) - batch_rank ||
      !std::ranges::equal(data.shape.first(batch_rank), indices.shape.first(batch_rank))) {
    refuse("indices of shape ", indices.shape, " do not fit data of shape ", data.shape, " with ",
           batch_rank, " batch axes");
  }
  const int64_t depth = indices.shape.back();
  Shape shape(indices.shape.first(indices.rank() - 1));
  const int64_t count = product(shape), per_batch = product(shape.from(batch_rank));
  const int64_t batch_size = product(data.shape.from(batch_rank));
  shape.append(data.shape.from(batch_rank + depth));
  const Shape strides = strides_of(data.shape);
  int64_t* offsets = call.scratch<int64_t>(count);
  dispatch(kIndexTypes, indices.type, [&]<typename Index>(Index) {
    const Index* given = indices.data<Index>();
    for (int64_t i = 0; i < count; ++i) {
      offsets[i] = batch_rank ? i / per_batch * batch_size : 0;
      for (int64_t axis = batch_rank; axis < batch_rank + depth; ++axis) {
        offsets[i] += checked_index(*given++, data.shape[axis]) * strides[axis];
      }
    }
  });
  return {shape, offsets, count, product(data.shape.from(batch_rank + depth))};
}

// The selection is repeated, `block` elements further on each time, until the output is full.
void gather(Call& call, const Slot& data, const Selection& selection, int64_t block = 0) {
  Slot& y = call.output(0, data.type, selection.shape);
  if (y.size == 0) return;
  const int64_t count = selection.count, length = selection.length;
  const int64_t* offsets = selection.offsets;
  dispatch_width(data.width(), [&]<typename T>(T) {
    const auto copy = [&](int64_t begin, int64_t end) {
      T* to = reinterpret_cast<T*>(y.bytes) + begin * length;
      const T* from = reinterpret_cast<const T*>(data.bytes) + begin / count * block;
      for (int64_t index = begin % count; begin < end; index = 0, from += block) {
        const int64_t last = std::min(count, index + end - begin);
        begin += last - index;
        if (length == 1) {
          for (; index < last; ++index) *to++ = from[offsets[index]];
        }
        for (; index < last; ++index, to += length) {
          std::memcpy(to, from + offsets[index], length * sizeof(T));
        }
      }
    };
    parallel_for(call.threads(), y.size / length, grain_for(length * sizeof(T)), copy);
  });
}

enum class Reduction { None, Add, Mul, Max, Min, Mean };

// Logic on bools, as NumPy has it.
template <typename Function, typename T>
void scatter_with(const Selection& selection, const T* updates, T* y) {
  for (int64_t index = 0; index < selection.count; ++index) {
    T* to = y + selection.offsets[index];
    for (int64_t i = 0; i < selection.length; ++i, ++updates) {
      if constexpr (std::is_same_v<T, Bool>) {
        to[i] = Function()(int(to[i]), int(*updates)) != 0;
      } else {
        to[i] = Function()(to[i], *updates);
      }
    }
  }
}

// The element that was there counts as one contribution, and integers round down.
template <typename T>
void scatter_mean(Call& call, const Selection& selection, const T* updates, Slot& y) {
  using Sum = std::conditional_t<std::is_integral_v<T>, __int128, long double>;
  struct Total {
    Sum sum;
    int64_t count;
  };
  T* values = y.data<T>();
  Total* totals = call.scratch<Total>(y.size);
  for (int64_t i = 0; i < y.size; ++i) totals[i] = {values[i], 1};
  for (int64_t index = 0; index < selection.count; ++index) {
    for (Total& total : std::span(totals + selection.offsets[index], selection.length)) {
      total = {total.sum + *updates++, total.count + 1};
    }
  }
  for (int64_t i = 0; i < y.size; ++i) {
    Sum mean = totals[i].sum / totals[i].count;
    if constexpr (std::is_integral_v<T>) mean -= totals[i].sum % totals[i].count < 0;
    values[i] = T(mean);
  }
}

// On one thread, so that repeated indices take effect in their order.
void scatter(Call& call, const Slot& data, const Selection& selection, Reduction reduction) {
  const Slot& updates = call.input(2);
  updates.require(data.type);
  if (updates.shape != selection.shape) {
    refuse("the updates have the shape ", updates.shape, ", not ", selection.shape);
  }
  Slot& y = &data == &updates ? call.output(0, data.type, data.shape)
                              : call.output_over({&data}, 0, data.type, data.shape);
  if (y.bytes != data.bytes) copy_bytes(y.bytes, data.bytes, data.nbytes(), call.threads());
  if (reduction == Reduction::None) {
    return dispatch_width(data.width(), [&]<typename T>(T) {
      const T* from = reinterpret_cast<const T*>(updates.bytes);
      for (int64_t index = 0; index < selection.count; ++index, from += selection.length) {
        T* to = reinterpret_cast<T*>(y.bytes) + selection.offsets[index];
        if (selection.length == 1) {
          *to = *from;
        } else {
          std::memcpy(to, from, selection.length * sizeof(T));
        }
      }
    });
  }
  dispatch(kNumbers + Types<Bool>(), data.type, [&]<typename T>(T) {
    const T* from = updates.data<T>();
    if (reduction == Reduction::Add) return scatter_with<Plus>(selection, from, y.data<T>());
    if (reduction == Reduction::Mul) return scatter_with<Times>(selection, from, y.data<T>());
    if (reduction == Reduction::Max) return scatter_with<Larger>(selection, from, y.data<T>());
    if (reduction == Reduction::Min) return scatter_with<Smaller>(selection, from, y.data<T>());
    if constexpr (std::is_same_v<T, Bool>) {
      refuse("bools have no mean");
    } else {
      scatter_mean(call, selection, from, y);
    }
  });
}

enum class Kind { Gather, GatherElements, GatherND, ScatterElements, ScatterND };

template <Kind kKind>
class Indexing final : public Step {
 public:
  explicit Indexing(const Attributes& attributes)
      : axis_(attributes.integer("axis", 0)), batch_rank_(attributes.integer("batch_dims", 0)) {
    if (!attributes.has("reduction")) return;
    reduction_ =
        Reduction(attributes.choice("reduction", {"none", "add", "mul", "max", "min", "mean"}));
  }

  void run(Call& call) const override {
    const Slot &data = call.input(0), &indices = call.input(1);
    if constexpr (kKind == Kind::Gather) {
      const size_t axis = checked_axis(axis_, data.rank());
      gather(call, data, select_along(call, data, indices, axis), product(data.shape.from(axis)));
    } else if constexpr (kKind == Kind::GatherElements) {
      gather(call, data, select_elements(call, data, indices, axis_));
    } else if constexpr (kKind == Kind::GatherND) {
      gather(call, data, select_slices(call, data, indices, batch_rank_));
    } else if constexpr (kKind == Kind::ScatterElements) {
      scatter(call, data, select_elements(call, data, indices, axis_), reduction_);
    } else {
      scatter(call, data, select_slices(call, data, indices, 0), reduction_);
    }
  }

 private:
  int64_t axis_, batch_rank_;
  Reduction reduction_ = Reduction::None;
};

const Registration kGather("Gather", make<Indexing<Kind::Gather>>);
const Registration kGatherElements("GatherElements", make<Indexing<Kind::GatherElements>>);
const Registration kGatherND("GatherND", make<Indexing<Kind::GatherND>>);
const Registration kScatterElements("ScatterElements", make<Indexing<Kind::ScatterElements>>);
const Registration kScatterND("ScatterND", make<Indexing<Kind::ScatterND>>);

}  // namespace
}  // namespace ortcore::cpu

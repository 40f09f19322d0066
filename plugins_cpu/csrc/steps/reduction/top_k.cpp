// TopK. Of equal elements the first comes first, and NaN counts as the largest, as in NumPy.
#include <algorithm>
#include <bit>

#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Below this share of a row, keeping a heap beats partitioning the whole of it.
constexpr int64_t kHeapShare = 16;

// One comparison for every element type keeps the sorting code to a single copy.
struct Entry {
  uint64_t key;
  int64_t index;
  bool operator<(const Entry& other) const {
    return key != other.key ? key < other.key : index < other.index;
  }
};

// An integer that sorts as `value` does.
template <typename T>
uint64_t key_of(T value) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  if constexpr (std::is_floating_point_v<T>) {
    if (value != value) return ~uint64_t{0};
    const auto bits = std::bit_cast<uint64_t>(double{value} + 0.0);  // -0 becomes 0.
    return bits & kSign ? ~bits : bits | kSign;
  } else {
    return static_cast<uint64_t>(value) ^ (std::is_signed_v<T> ? kSign : 0);
  }
}

void sort_first(Entry* entries, int64_t k, int64_t count) {
  if (k * kHeapShare < count) return std::partial_sort(entries, entries + k, entries + count);
  std::nth_element(entries, entries + k - 1, entries + count);
  std::sort(entries, entries + k);
}

class TopK final : public Step {
 public:
  explicit TopK(const Attributes& attributes)
      : axis_(attributes.integer("axis")), flip_(attributes.flag("largest") ? ~uint64_t{0} : 0) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const size_t axis = checked_axis(axis_, x.rank());
    const int64_t count = x.shape[axis], k = call.input(1).integer();
    if (k < 0 || k > count) refuse("k is ", k, ", but must be from 0 to ", count);
    Shape shape = x.shape;
    shape[axis] = k;
    Slot& values = call.output(0, x.type, shape);
    int64_t* indices = call.output(1, ElementType::Int64, shape).data<int64_t>();
    if (values.size == 0) return;
    const int64_t inner = product(Dimensions(shape).subspan(axis + 1));
    Entry* scratch = call.scratch<Entry>(checked_multiply(count, thread_count(call.threads())));

    dispatch(kNumbers, x.type, [&]<typename T>(T) {
      const T* from = x.data<T>();
      T* to = values.data<T>();
      const auto select = [&](int64_t begin, int64_t end, int slot) {
        Entry* entries = scratch + slot * count;
        for (int64_t row = begin; row < end; ++row) {
          const T* source = from + row / inner * count * inner + row % inner;
          for (int64_t i = 0; i < count; ++i) entries[i] = {key_of(source[i * inner]) ^ flip_, i};
          sort_first(entries, k, count);
          for (int64_t i = 0, at = row / inner * k * inner + row % inner; i < k; ++i, at += inner) {
            indices[at] = entries[i].index;
            to[at] = source[entries[i].index * inner];
          }
        }
      };
      parallel_for(call.threads(), x.size / count, 1 + 1024 / count, select);
    });
  }

 private:
  int64_t axis_;
  uint64_t flip_;
};

const Registration kTopK("TopK", make<TopK>);

}  // namespace
}  // namespace ortcore::cpu

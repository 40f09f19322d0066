// Steps that select by a mask of bools: NonZero and Compress.
#include <algorithm>
#include <cstring>

#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kGrain = 8192;

// Returns the positions of the true elements among the first `count`, in scratch.
std::span<const int64_t> true_positions(Call& call, const Slot& mask, int64_t count) {
  const Bool* flags = mask.data<Bool>();
  const int64_t most = std::count_if(flags, flags + count, [](bool flag) { return flag; });
  int64_t *positions = call.scratch<int64_t>(most), found = 0;
  for (int64_t at = 0; at < count && found < most; ++at) {
    positions[found] = at;
    found += bool(flags[at]);
  }
  return {positions, size_t(found)};
}

void non_zero(Call& call) {
  const Slot& x = call.input(0);
  const std::span positions = true_positions(call, x, x.size);
  const int64_t count = positions.size(), rank = x.rank();
  int64_t* y = call.output(0, ElementType::Int64, Shape{rank, count}).data<int64_t>();
  if (rank == 0) return;
  parallel_for(call.threads(), count, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      int64_t rest = positions[n];
      for (int64_t axis = rank - 1; axis > 0; rest /= x.shape[axis--]) {
        y[axis * count + n] = rest % x.shape[axis];
      }
      y[n] = rest;
    }
  });
}

// With no axis, the input is flattened. A mask that is too long is cut, and one that is too short
// drops the rest.
class Compress final : public Step {
 public:
  explicit Compress(const Attributes& attributes)
      : flattens_(!attributes.has("axis")), axis_(attributes.integer("axis", 0)) {}

  void run(Call& call) const override {
    const Slot &x = call.input(0), &mask = call.input(1);
    Shape shape = flattens_ ? Shape(1, x.size) : x.shape;
    const size_t axis = checked_axis(axis_, shape.size());
    const int64_t size = shape[axis];
    const std::span positions = true_positions(call, mask, std::min(mask.size, size));
    const int64_t count = shape[axis] = positions.size();
    Slot& y = call.output(0, x.type, shape);
    if (y.size == 0) return;
    const int64_t length = product(shape.from(axis + 1)), nbytes = length * x.width();
    const auto copy = [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        const int64_t source = n / count * size + positions[n % count];
        std::memcpy(y.bytes + n * nbytes, x.bytes + source * nbytes, nbytes);
      }
    };
    parallel_for(call.threads(), y.size / length, kGrain / length + 1, copy);
  }

 private:
  bool flattens_;
  int64_t axis_;
};

const Registration kNonZero("NonZero", non_zero);
const Registration kCompress("Compress", make<Compress>);

}  // namespace
}  // namespace ortcore::cpu

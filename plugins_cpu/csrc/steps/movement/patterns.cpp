// ConstantOfShape, Range and Trilu: tensors that are wholly or partly a pattern.
#include <algorithm>
#include <cmath>

#include "engine/arithmetic.h"
#include "engine/step.h"
#include "engine/strided.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// The value is the second input.
void constant_of_shape(Call& call) {
  const Slot& value = call.input(1);
  value.require_one_element();
  Slot& y = call.output(0, value.type, call.input(0).integers());
  fill(y.bytes, value.bytes, value.width(), y.size, call.threads());
}

template <typename T>
int64_t range_length(T start, T limit, T delta) {
  if (delta == 0) refuse("delta is zero");
  if constexpr (std::is_integral_v<T>) {
    if (delta > 0 ? limit <= start : limit >= start) return 0;
    const uint64_t distance = uint64_t(std::max(start, limit)) - uint64_t(std::min(start, limit));
    const uint64_t step = delta > 0 ? uint64_t(delta) : 0 - uint64_t(delta);
    return std::min<uint64_t>((distance - 1) / step + 1, INT64_MAX);
  } else {
    const double length = std::ceil(double(limit - start) / delta);
    if (length != length) refuse("the range from ", start, " to ", limit, " has no length");
    return std::max<int64_t>(convert<int64_t>(length), 0);
  }
}

void range(Call& call) {
  const ElementType type = call.input(0).type;
  dispatch(kFloats + kSigned, type, [&]<typename T>(T) {
    const T start = call.input(0).scalar<T>(), delta = call.input(2).scalar<T>();
    const int64_t length = range_length(start, call.input(1).scalar<T>(), delta);
    T* y = call.output(0, type, {&length, 1}).data<T>();
    using Exact = std::conditional_t<std::is_integral_v<T>, Wrapping<T>, double>;
    for (int64_t i = 0; i < length; ++i) y[i] = T(Exact(start) + Exact(i) * Exact(delta));
  });
}

class Trilu final : public Step {
 public:
  explicit Trilu(const Attributes& attributes) : upper_(attributes.integer("upper", 1)) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() < 2) refuse("the input must have two axes or more");
    const int64_t rows = x.shape[x.rank() - 2], columns = x.shape.back(), width = x.width();
    const int64_t shift =
        std::clamp(call.has_input(1) ? call.input(1).integer() : 0, -rows, columns);
    Slot& y = call.output_over({&x}, 0, x.type, x.shape);
    if (y.size == 0) return;
    const int64_t nbytes = columns * width;
    const auto mask_rows = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t cut = std::clamp<int64_t>(row % rows + shift + !upper_, 0, columns) * width;
        std::byte* to = y.bytes + row * nbytes;
        if (y.bytes != x.bytes) std::memcpy(to, x.bytes + row * nbytes, nbytes);
        std::memset(upper_ ? to : to + cut, 0, upper_ ? cut : nbytes - cut);
      }
    };
    parallel_for(call.threads(), y.size / columns, grain_for(nbytes), mask_rows);
  }

 private:
  bool upper_;
};

const Registration kConstantOfShape("ConstantOfShape", constant_of_shape);
const Registration kRange("Range", range);
const Registration kTrilu("Trilu", make<Trilu>);

}  // namespace
}  // namespace ortcore::cpu

// Categorical features: finding a number in a list, and marking positions with ones.
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>

#include "engine/frame.h"
#include "steps/ml/rows.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kUnknown = -1;

// Drops the fraction. NaN, and what int64 cannot hold, have no such integer.
template <typename T>
std::optional<int64_t> truncated(T value) {
  if (std::is_floating_point_v<T> && !(value >= -0x1p63 && value < 0x1p63)) return std::nullopt;
  return int64_t(value);
}

// Gives each number's last position in `integers` or in `reals`, or -1. WordNumbers does the same
// for strings. Among reals, NaN finds NaN. Among integers, a float is looked up without its
// fraction.
class KeyNumbers final : public Step {
 public:
  explicit KeyNumbers(const Attributes& attributes) : are_reals_(attributes.has("reals")) {
    for (const int64_t key : attributes.integers("integers")) keys_.emplace_back(key, keys_.size());
    for (const double key : attributes.reals("reals")) keys_.emplace_back(bits(key), keys_.size());
    std::ranges::sort(keys_);
  }

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    int64_t* y = call.output(0, ElementType::Int64, x.shape).data<int64_t>();
    dispatch(kFloats + Types<int64_t, int32_t, int16_t>(), x.type, [&]<typename T>(T) {
      for_each_row(call, x.size, 1, [&, from = x.data<T>()](int64_t at) {
        y[at] = position_of(are_reals_ ? bits(from[at]) : truncated(from[at]));
      });
    });
  }

 private:
  using Entry = std::pair<int64_t, int64_t>;

  // All NaNs have the same result, and so do both zeros.
  static int64_t bits(double real) {
    return std::isnan(real) ? -1 : real == 0 ? 0 : std::bit_cast<int64_t>(real);
  }

  [[gnu::noinline]] int64_t position_of(std::optional<int64_t> key) const {
    if (!key) return kUnknown;
    const auto after = std::ranges::upper_bound(keys_, *key, {}, &Entry::first);
    return after != keys_.begin() && after[-1].first == *key ? after[-1].second : kUnknown;
  }

  bool are_reals_;
  std::vector<Entry> keys_;  // Each with its position.
};

// Takes the categories, which only an error needs, and their positions.
class OneHotEncoder final : public Step {
 public:
  explicit OneHotEncoder(const Attributes& attributes)
      : width_(attributes.integer("categories")), allows_unknown_(attributes.flag("zeros")) {}

  void run(Call& call) const override {
    const Slot& positions = call.input(1);
    const int64_t *columns = positions.data<int64_t>(), *end = columns + positions.size;
    if (const int64_t* unknown = allows_unknown_ ? end : std::find(columns, end, kUnknown);
        unknown != end) {
      refuse_unknown(call, unknown - columns);
    }
    Shape shape = positions.shape;
    shape.push_back(width_);
    Slot& y = call.output(0, ElementType::Float32, shape);
    for_each_row(call, y.size, width_, [&, ones = y.data<float>()](int64_t row) {
      std::fill_n(ones + row * width_, width_, 0.f);
      if (columns[row] != kUnknown) ones[row * width_ + columns[row]] = 1;
    });
  }

 private:
  static void refuse_unknown(Call& call, int64_t at) {
    constexpr const char* kUnlisted = " is not one of its categories";
    const Slot& x = call.input(0);
    if (x.type == ElementType::String) {
      std::string spare;
      refuse("'", call.frame().caller().utf8(x.data<Text>()[at], spare), "'", kUnlisted);
    }
    dispatch(kFloats + kSigned, x.type, [&]<typename T>(T) { refuse(x.data<T>()[at], kUnlisted); });
  }

  int64_t width_;
  bool allows_unknown_;
};

// The standard operator. An index that is out of range marks nothing.
class OneHot final : public Step {
 public:
  explicit OneHot(const Attributes& attributes) : axis_(attributes.integer("axis")) {}

  void run(Call& call) const override {
    const Slot &x = call.input(0), &values = call.input(2);
    const int64_t depth = call.input(1).integer();
    if (depth <= 0 || values.rank() != 1 || values.size != 2) {
      refuse("it takes a positive depth, not ", depth, ", and the two values [off, on]");
    }
    const size_t axis = checked_axis(axis_, x.rank() + 1);
    Shape shape = x.shape;
    shape.push_back(depth);
    std::rotate(shape.begin() + axis, shape.end() - 1, shape.end());
    Slot& y = call.output(0, values.type, shape);
    dispatch_width(values.width(), [&]<typename T>(T) {
      const T off = *reinterpret_cast<const T*>(values.bytes);
      T* to = reinterpret_cast<T*>(y.bytes);
      for_each_row(call, y.size, 1, [off, to](int64_t at) { to[at] = off; });
    });
    const int64_t inner = product(x.shape.from(axis)), width = values.width();
    dispatch(Types<double, int64_t>(), x.type, [&]<typename T>(T) {
      for_each_row(call, x.size, 1, [&](int64_t at) {
        const int64_t index = truncated(x.data<T>()[at]).value_or(depth);
        if (index < -depth || index >= depth) return;
        const int64_t row = at / inner * depth + (index < 0 ? index + depth : index);
        std::memcpy(y.bytes + (row * inner + at % inner) * width, values.bytes + width, width);
      });
    });
  }

 private:
  int64_t axis_;
};

// Gives bools, which a Cast then converts.
class EyeLike final : public Step {
 public:
  explicit EyeLike(const Attributes& attributes) : diagonal_(attributes.integer("k")) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    if (x.rank() != 2) refuse("the input must have two axes");
    const int64_t width = x.shape[1];
    Bool* y = call.output(0, ElementType::Bool, x.shape).data<Bool>();
    for_each_row(call, x.size, width, [&](int64_t row) {
      for (int64_t i = 0; i < width; ++i) y[row * width + i] = i - row == diagonal_;
    });
  }

 private:
  int64_t diagonal_;
};

const Registration kKeyNumbers("KeyNumbers", make<KeyNumbers>);
const Registration kOneHotEncoder("OneHotEncoder", make<OneHotEncoder>);
const Registration kOneHot("OneHot", make<OneHot>);
const Registration kEyeLike("EyeLike", make<EyeLike>);

}  // namespace
}  // namespace ortcore::cpu

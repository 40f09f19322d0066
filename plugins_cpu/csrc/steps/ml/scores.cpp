// Transforms the raw scores of the models of ai.onnx.ml, and finds each row's best class.
// ortcore_cpu/_scores.py describes the attributes.
#include <cmath>
#include <numbers>

#include "steps/ml/rows.h"

namespace ortcore::cpu {
namespace {

// The normal distribution's quantile, by Newton's method on the logarithm of its lower tail. That
// is concave, so from a start below the root, each iteration rises towards it.
double probit(double p) {
  if (p > 0.5) return -probit(1 - p);
  if (p == 0.5) return 0;
  double x = -std::sqrt(-2 * std::log(p));  // NaN for a negative p, and -infinity for zero.
  for (;;) {
    const double tail = std::erfc(-x / std::numbers::sqrt2) / 2;
    const double density = std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    const double rise = std::log(p / tail) * tail / density;
    if (!(rise > 0)) return x;
    x += rise;
    if (rise < 1e-9) return x;  // The error that is left is about its square.
  }
}

class Scores final : public Step {
 public:
  explicit Scores(const Attributes& attributes)
      : transform_(Transform(attributes.choice(
            "post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT", "SIGN"}))),
        to_(ElementType(attributes.integer("to"))),
        base_(attributes.reals("base")),
        binary_column_(attributes.integer("binary_column", -1)),
        binary_total_(attributes.real("binary_total")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() != 1 && x.rank() != 2) refuse("the input must have one or two axes");
    const int64_t rows = x.rank() == 2 ? x.shape[0] : 1, given = width_of(x);
    if (given <= std::max<int64_t>(binary_column_, 0)) refuse("it has too few scores: ", given);
    const int64_t width = binary_column_ < 0 ? given : 2;
    const int64_t base_stride = stride_over(base_.size(), given, "its list of base values");
    Slot& y = call.output(0, to_, Shape{rows, width});
    int64_t* best = call.output(1, ElementType::Int64, Shape(1, rows)).data<int64_t>();
    double* exact = to_ == ElementType::Float64 ? y.data<double>() : call.scratch<double>(y.size);
    for_each_row(call, y.size, width, [&](int64_t row) {
      const auto score = [&](int64_t column) {
        const int64_t at = row * given + column;
        return base_[column * base_stride] +
               (x.type == ElementType::Float32 ? x.data<float>()[at] : x.data<double>()[at]);
      };
      const std::span scores(exact + row * width, width);
      if (binary_column_ < 0) {
        for (int64_t i = 0; i < width; ++i) scores[i] = score(i);
      } else {
        // A forest's votes are each 1/n in float32. Half of them make 0.5 only once rounded.
        scores[1] =
            to_ == ElementType::Float32 ? float(score(binary_column_)) : score(binary_column_);
        scores[0] = binary_total_ - scores[1];
      }
      // Rounded first, so that a tie which the output shows goes to the first class.
      best[row] = std::ranges::max_element(scores, std::less<float>()) - scores.begin();
      transform(scores);
      if (to_ != ElementType::Float64) std::ranges::copy(scores, y.data<float>() + row * width);
    });
  }

 private:
  enum class Transform { None, Softmax, Logistic, SoftmaxZero, Probit, Sign };

  void transform(std::span<double> row) const {
    if (transform_ == Transform::Softmax || transform_ == Transform::SoftmaxZero) {
      return softmax(row);
    }
    for (double& score : row) {
      if (transform_ == Transform::Logistic) score = 1 / (1 + std::exp(-score));
      if (transform_ == Transform::Probit) score = probit(score);
      if (transform_ == Transform::Sign) score = score > 0 ? 1 : -1;
    }
  }

  void softmax(std::span<double> row) const {
    constexpr double kZero = 1e-7;  // Scores nearer to zero than this are left out of SoftmaxZero.
    const double largest = std::ranges::max(row);
    double total = 0;
    for (double& score : row) {
      const bool left_out = transform_ == Transform::SoftmaxZero && std::abs(score) <= kZero;
      total += score = left_out ? 0 : std::exp(score - largest);
    }
    for (double& score : row) score /= total;
  }

  Transform transform_;
  ElementType to_;
  std::vector<double> base_;
  int64_t binary_column_;
  double binary_total_;
};

const Registration kScores("Scores", make<Scores>);

}  // namespace
}  // namespace ortcore::cpu

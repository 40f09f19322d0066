// Pre- and post-processing for the models of ai.onnx.ml: scaling features, and transforming scores.
#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/step.h"

namespace ortcore::cpu {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

int64_t width_of(const Slot& x) { return x.rank() ? x.shape[x.rank() - 1] : 1; }

// The stride through a list that has one value for each column, or one for all.
int64_t stride_over(const std::vector<double>& values, int64_t width, const char* name) {
  const int64_t count = values.size();
  if (count != 1 && count != width) {
    refuse(name, " has ", count, " values, but must have 1 or ", width);
  }
  return count != 1;
}

class Scaler final : public Step {
 public:
  explicit Scaler(const Attributes& attributes)
      : offsets_(attributes.reals("offset")), scales_(attributes.reals("scale")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const int64_t width = width_of(x);
    const int64_t offset_stride = stride_over(offsets_, width, "offset");
    const int64_t scale_stride = stride_over(scales_, width, "scale");
    float* y = call.output(0, ElementType::Float32, x.shape).data<float>();
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      for (const T *row = x.data<T>(), *end = row + x.size; row < end; row += width) {
        for (int64_t i = 0; i < width; ++i) {
          *y++ = (row[i] - T(offsets_[i * offset_stride])) * T(scales_[i * scale_stride]);
        }
      }
    });
  }

 private:
  std::vector<double> offsets_, scales_;
};

class Normalizer final : public Step {
 public:
  explicit Normalizer(const Attributes& attributes)
      : norm_(Norm(attributes.choice("norm", {"MAX", "L1", "L2"}))) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const int64_t width = width_of(x);
    float* y = call.output(0, ElementType::Float32, x.shape).data<float>();
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      for (const T *row = x.data<T>(), *end = row + x.size; row < end; row += width) {
        const double size = norm_of(std::span(row, width)), divisor = size == 0 ? 1 : size;
        for (int64_t i = 0; i < width; ++i) *y++ = row[i] / divisor;
      }
    });
  }

 private:
  enum class Norm { Max, L1, L2 };

  template <typename T>
  double norm_of(std::span<const T> row) const {
    double size = norm_ == Norm::Max ? -kInfinity : 0;
    for (const double value : row) {
      if (norm_ != Norm::Max) {
        size += norm_ == Norm::L1 ? std::abs(value) : value * value;
      } else if (value > size || std::isnan(value)) {
        size = value;
      }
    }
    return norm_ == Norm::L2 ? std::sqrt(size) : size;
  }

  Norm norm_;
};

// Transforms raw float64 scores, and finds the index of each row's best class.
// ortcore_cpu/_scores.py describes the attributes.
class Scores final : public Step {
 public:
  explicit Scores(const Attributes& attributes)
      : transform_(Transform(
            attributes.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"}))),
        base_(attributes.reals("base")),
        binary_column_(attributes.integer("binary_column", -1)),
        binary_total_(attributes.real("binary_total")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() != 1 && x.rank() != 2) refuse("the input must have one or two axes");
    const int64_t rows = x.rank() == 2 ? x.shape[0] : 1, given = width_of(x);
    if (given <= std::max<int64_t>(binary_column_, 0)) refuse("it has too few scores: ", given);
    const int64_t width = binary_column_ < 0 ? given : 2;
    const int64_t base_stride = stride_over(base_, given, "its list of base values");
    double* y = call.output(0, ElementType::Float64, Shape{rows, width}).data<double>();
    int64_t* best = call.output(1, ElementType::Int64, Shape(1, rows)).data<int64_t>();
    const double* raw = x.data<double>();
    for (int64_t row = 0; row < rows; ++row, raw += given, y += width) {
      if (binary_column_ < 0) {
        for (int64_t i = 0; i < width; ++i) y[i] = raw[i] + base_[i * base_stride];
      } else {
        y[1] = raw[binary_column_] + base_[binary_column_ * base_stride];
        y[0] = binary_total_ - y[1];
      }
      // Rounded first, so that a tie which the output shows goes to the first class.
      best[row] = std::max_element(y, y + width, std::less<float>()) - y;
      transform(std::span(y, width));
    }
  }

 private:
  enum class Transform { None, Softmax, Logistic, SoftmaxZero };

  void transform(std::span<double> row) const {
    constexpr double kZero = 1e-7;  // Scores nearer to zero than this are left out of SoftmaxZero.
    if (transform_ == Transform::None) return;
    if (transform_ == Transform::Logistic) {
      for (double& score : row) score = 1 / (1 + std::exp(-score));
      return;
    }
    const double largest = std::ranges::max(row);
    double total = 0;
    for (double& score : row) {
      const bool left_out = transform_ == Transform::SoftmaxZero && std::abs(score) <= kZero;
      total += score = left_out ? 0 : std::exp(score - largest);
    }
    for (double& score : row) score /= total;
  }

  Transform transform_;
  std::vector<double> base_;
  int64_t binary_column_;
  double binary_total_;
};

const Registration kScaler("Scaler", make<Scaler>);
const Registration kNormalizer("Normalizer", make<Normalizer>);
const Registration kScores("Scores", make<Scores>);

}  // namespace
}  // namespace ortcore::cpu

// The operators of ai.onnx.ml that scale, fill in, pick and join numeric features.
#include <cmath>
#include <limits>

#include "steps/ml/rows.h"

namespace ortcore::cpu {
namespace {

constexpr auto kFeatureTypes = kFloats + Types<int64_t, int32_t>();

class Scaler final : public Step {
 public:
  explicit Scaler(const Attributes& attributes)
      : offsets_(attributes.reals("offset")), scales_(attributes.reals("scale")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const int64_t width = width_of(x);
    const int64_t offset_stride = stride_over(offsets_.size(), width, "offset");
    const int64_t scale_stride = stride_over(scales_.size(), width, "scale");
    float* y = call.output(0, ElementType::Float32, x.shape).data<float>();
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      for_each_row(call, x.size, width, [&, from = x.data<T>()](int64_t row) {
        for (int64_t i = 0, at = row * width; i < width; ++i, ++at) {
          y[at] = (from[at] - T(offsets_[i * offset_stride])) * T(scales_[i * scale_stride]);
        }
      });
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
      for_each_row(call, x.size, width, [&](int64_t row) {
        const std::span values(x.data<T>() + row * width, width);
        const double size = norm_of(values), divisor = size == 0 ? 1 : size;
        for (int64_t i = 0; i < width; ++i) y[row * width + i] = values[i] / divisor;
      });
    });
  }

 private:
  enum class Norm { Max, L1, L2 };

  template <typename T>
  double norm_of(std::span<const T> row) const {
    double size = norm_ == Norm::Max ? -std::numeric_limits<double>::infinity() : 0;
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

class Binarizer final : public Step {
 public:
  explicit Binarizer(const Attributes& attributes) : threshold_(attributes.real("threshold")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    Slot& y = call.output_over({&x}, 0, x.type, x.shape);
    dispatch(kFeatureTypes, x.type, [&]<typename T>(T) {
      for_each_row(call, x.size, 1, [&, from = x.data<T>(), to = y.data<T>()](int64_t at) {
        to[at] = from[at] > threshold_;
      });
    });
  }

 private:
  double threshold_;
};

class Imputer final : public Step {
 public:
  explicit Imputer(const Attributes& attributes)
      : reals_{attributes.real("replaced_value_float"), attributes.reals("imputed_value_floats"),
               "imputed_value_floats"},
        integers_{attributes.integer("replaced_value_int64"),
                  attributes.integers("imputed_value_int64s"), "imputed_value_int64s"} {}

  void run(Call& call) const override {
    dispatch(kFeatureTypes, call.input(0).type, [&]<typename T>(T) {
      if constexpr (std::is_integral_v<T>) {
        impute<T>(call, integers_);
      } else {
        impute<T>(call, reals_);
      }
    });
  }

 private:
  template <typename Wide>
  struct Rule {
    Wide missing;
    std::vector<Wide> substitutes;
    const char* name;
  };

  template <typename T, typename Wide>
  static void impute(Call& call, const Rule<Wide>& rule) {
    const Slot& x = call.input(0);
    const int64_t width = width_of(x);
    const int64_t stride = stride_over(rule.substitutes.size(), width, rule.name);
    const T* from = x.data<T>();
    T* to = call.output_over({&x}, 0, x.type, x.shape).data<T>();
    const bool nan_is_missing = std::isnan(rule.missing);
    for_each_row(call, x.size, width, [&](int64_t row) {
      for (int64_t i = 0, at = row * width; i < width; ++i, ++at) {
        const bool is_missing = nan_is_missing ? std::isnan(from[at]) : from[at] == rule.missing;
        to[at] = is_missing ? T(rule.substitutes[i * stride]) : from[at];
      }
    });
  }

  Rule<double> reals_;
  Rule<int64_t> integers_;
};

// A vector is taken as one row, and so gives a matrix.
void extract_features(Call& call) {
  const Slot &x = call.input(0), &picks = call.input(1);
  const int64_t width = width_of(x), count = picks.size;
  const int64_t* indices = picks.data<int64_t>();
  for (const int64_t index : std::span(indices, count)) {
    if (index < 0) refuse("index ", index, " is negative");
    checked_index(index, width);
  }
  Shape shape = x.rank() < 2 ? Shape{1, count} : x.shape;
  shape[shape.size() - 1] = count;
  Slot& y = call.output(0, x.type, shape);
  dispatch_width(x.width(), [&]<typename T>(T) {
    for_each_row(call, y.size, count, [&](int64_t row) {
      const T* from = reinterpret_cast<const T*>(x.bytes) + row * width;
      T* to = reinterpret_cast<T*>(y.bytes) + row * count;
      for (int64_t i = 0; i < count; ++i) to[i] = from[indices[i]];
    });
  });
}

// Each float32 input is cut, or padded with zeros, to its stated width.
class FeatureVectorizer final : public Step {
 public:
  explicit FeatureVectorizer(const Attributes& attributes)
      : widths_(attributes.integers("inputdimensions")) {
    for (const int64_t width : widths_) {
      if (width < 0) refuse("inputdimensions has the negative width ", width);
      total_ = checked_add(total_, width);
    }
  }

  void run(Call& call) const override {
    if (call.input_count() != widths_.size()) {
      refuse("it has ", call.input_count(), " inputs, but ", widths_.size(), " inputdimensions");
    }
    const int64_t rows = rows_of(call.input(0));
    float* y = call.output(0, ElementType::Float32, Shape{rows, total_}).data<float>();
    for (size_t index = 0; index < widths_.size(); y += widths_[index++]) {
      const Slot& x = call.input(index);
      if (rows_of(x) != rows) refuse("input ", index, " has ", rows_of(x), " rows, not ", rows);
      const int64_t given = rows ? x.size / rows : 0, width = widths_[index];
      for_each_row(call, rows * width, width, [&, from = x.data<float>()](int64_t row) {
        float* to = y + row * total_;
        std::fill(std::copy_n(from + row * given, std::min(given, width), to), to + width, 0.f);
      });
    }
  }

 private:
  static int64_t rows_of(const Slot& x) { return x.rank() > 1 ? x.shape[0] : 1; }

  std::vector<int64_t> widths_;
  int64_t total_ = 0;
};

const Registration kScaler("Scaler", make<Scaler>);
const Registration kNormalizer("Normalizer", make<Normalizer>);
const Registration kBinarizer("Binarizer", make<Binarizer>);
const Registration kImputer("Imputer", make<Imputer>);
const Registration kArrayFeatureExtractor("ArrayFeatureExtractor", extract_features);
const Registration kFeatureVectorizer("FeatureVectorizer", make<FeatureVectorizer>);

}  // namespace
}  // namespace ortcore::cpu

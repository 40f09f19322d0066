// Support vector machines, in float64. A classifier is one against one, laid out as in libsvm.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/step.h"
#include "kernels/pairwise.h"
#include "parallel/parallel_for.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kBlockRows = 8;

double dot(const double* a, const double* b, int64_t count) {
  return std::transform_reduce(a, a + count, b, 0.0);
}

// Finds the probabilities `p` that minimise p Q p and sum to one: the second method of Wu, Lin and
// Weng (2004). It stops where libsvm does, since solving exactly moves the third digit.
void couple(const double* q, int64_t classes, double* p, double* gradient) {
  std::fill_n(p, classes, 1.0 / classes);
  for (int64_t iteration = 0; iteration < std::max<int64_t>(100, classes); ++iteration) {
    check_stop();
    for (int64_t i = 0; i < classes; ++i) gradient[i] = dot(q + i * classes, p, classes);
    const double objective = dot(p, gradient, classes);
    const auto is_unsettled = [&](double g) { return std::abs(objective - g) >= 0.005 / classes; };
    if (std::none_of(gradient, gradient + classes, is_unsettled)) return;
    for (int64_t i = 0; i < classes; ++i) {
      const double change = (dot(p, gradient, classes) - gradient[i]) / q[i * classes + i];
      p[i] += change;
      for (int64_t j = 0; j < classes; ++j) {
        p[j] /= 1 + change;
        gradient[j] = (gradient[j] + change * q[i * classes + j]) / (1 + change);
      }
    }
  }
}

// Takes the rows, the support vectors as columns, and their coefficients. Gives the scores, and for
// a classifier, which has `vectors_per_class`, the index of each row's class.
class SupportVectors final : public Step {
 public:
  explicit SupportVectors(const Attributes& attributes)
      : kernel_(Kernel(attributes.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"}))),
        rho_(attributes.reals("rho")),
        slopes_(attributes.reals("prob_a")),
        offsets_(attributes.reals("prob_b")) {
    if (const std::vector<double>& given = attributes.reals("kernel_params"); !given.empty()) {
      if (given.size() != 3) refuse("kernel_params has ", given.size(), " values, not 3");
      gamma_ = given[0], constant_ = given[1], degree_ = given[2];
    }
    for (const int64_t count : attributes.integers("vectors_per_class")) {
      if (count < 0) refuse("vectors_per_class has the negative count ", count);
      starts_.push_back(checked_add(starts_.back(), count));
    }
    classes_ = starts_.size() - 1;
    const size_t pairs = classes_ * (classes_ - 1) / 2;
    if (classes_ && (!pairs || rho_.size() != pairs)) {
      refuse("rho has ", rho_.size(), " values, but needs one for each pair of ", classes_,
             " classes, of which there must be two or more");
    }
    if (!slopes_.empty() && (slopes_.size() != pairs || offsets_.size() != pairs)) {
      refuse("prob_a and prob_b have ", slopes_.size(), " and ", offsets_.size(), " values, not ",
             pairs);
    }
    width_ = !classes_ ? 1 : !slopes_.empty() || classes_ == 2 ? classes_ : pairs;
  }

  void run(Call& call) const override {
    const Slot &x = call.input(0), &vectors = call.input(1), &coefficients = call.input(2);
    if (x.rank() != 1 && x.rank() != 2) {
      refuse("the input must have the shape [features] or [rows, features]");
    }
    const int64_t rows = x.rank() == 2 ? x.shape[0] : 1;
    const int64_t features = vectors.shape[0], count = vectors.shape[1];
    if (x.shape.back() != features) {
      refuse("it takes ", features, " features, not ", x.shape.back());
    }
    if (classes_ && count != starts_.back()) refuse("vectors_per_class does not sum to ", count);
    if (const int64_t needed = classes_ ? checked_multiply(classes_ - 1, count) : count;
        coefficients.size != needed) {
      refuse("it has ", coefficients.size, " coefficients, but needs ", needed);
    }
    double* y = call.output(0, ElementType::Float64, Shape{rows, width_}).data<double>();
    int64_t* best = call.output(1, ElementType::Int64, Shape(1, rows)).data<int64_t>();
    const int64_t block = std::min(rows, kBlockRows);
    const int64_t threads = rows > block ? thread_count(call.threads()) : 1;
    const int64_t share = block * count + classes_ * (classes_ + 1);
    double* scratch = call.scratch<double>(threads * share);
    const double* duals = coefficients.data<double>();
    parallel_for(threads, rows, block, [&](int64_t begin, int64_t end, int slot) {
      double *values = scratch + slot * share, *spare = values + block * count;
      for (int64_t top = begin; top < end; top += block) {
        const int64_t height = std::min(block, end - top);
        apply_kernel({x.data<double>() + top * features, vectors.data<double>(), values, height,
                      features, count, count});
        for (int64_t row = top; row < top + height; ++row) {
          const double* own = values + (row - top) * count;
          if (classes_) {
            best[row] = classify(own, duals, y + row * width_, spare);
          } else {
            y[row] = dot(own, duals, count) + (rho_.empty() ? 0 : rho_[0]);
          }
        }
      }
    });
  }

 private:
  enum class Kernel { Linear, Polynomial, Radial, Sigmoid };

  void apply_kernel(const Pairs<double>& pairs) const {
    const PairwiseKernels& kernels = pairwise_kernels();
    (kernel_ == Kernel::Radial ? kernels.double_distances : kernels.double_products)(pairs);
    for (double& y : std::span(pairs.y, pairs.rows * pairs.count)) {
      if (kernel_ == Kernel::Radial) y = std::exp(-gamma_ * y);
      if (kernel_ == Kernel::Polynomial) y = std::pow(gamma_ * y + constant_, degree_);
      if (kernel_ == Kernel::Sigmoid) y = std::tanh(gamma_ * y + constant_);
    }
  }

  // Writes one row's margins or probabilities, and returns the class that wins most pairs.
  int64_t classify(const double* values, const double* duals, double* y, double* spare) const {
    // Pairwise probabilities are kept this far from 0 and 1, as in libsvm.
    constexpr double kLeast = 1e-7;
    const auto part = [&](int64_t of, int64_t dual_row) {
      return dot(values + starts_[of], duals + dual_row * starts_.back() + starts_[of],
                 starts_[of + 1] - starts_[of]);
    };
    double *wins = spare, *q = spare + classes_;
    std::fill_n(spare, classes_ * (classes_ + 1), 0);
    for (int64_t i = 0, pair = 0; i < classes_; ++i) {
      for (int64_t j = i + 1; j < classes_; ++j, ++pair) {
        const double margin = part(i, j - 1) + part(j, i) + rho_[pair];
        ++wins[margin > 0 ? i : j];
        if (slopes_.empty()) {
          y[pair] = margin;
          continue;
        }
        const double odds_against = std::exp(margin * slopes_[pair] + offsets_[pair]);
        const double first = std::clamp(1 / (1 + odds_against), kLeast, 1 - kLeast);
        q[i * classes_ + i] += (1 - first) * (1 - first);
        q[j * classes_ + j] += first * first;
        q[i * classes_ + j] = q[j * classes_ + i] = -first * (1 - first);
      }
    }
    const int64_t best = std::max_element(wins, wins + classes_) - wins;
    if (!slopes_.empty()) {
      couple(q, classes_, y, spare);
    } else if (classes_ == 2) {
      y[1] = y[0];
      y[0] = -y[1];
    }
    return best;
  }

  Kernel kernel_;
  double gamma_ = 0, constant_ = 0, degree_ = 0;
  std::vector<double> rho_, slopes_, offsets_;
  std::vector<int64_t> starts_ = {0};  // Of each class's vectors, and then their end.
  int64_t classes_, width_;
};

const Registration kSupportVectors("SupportVectors", make<SupportVectors>);

}  // namespace
}  // namespace ortcore::cpu

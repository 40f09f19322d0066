// Walks decision trees. ortcore_cpu/_forest.py describes the tables, and has checked every link.
#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Rows go down one tree together: its nodes stay in cache, and their walks overlap in the core.
constexpr int64_t kRowBlock = 32;

enum class Aggregate { Average, Sum, Min, Max };

struct Branch {
  int32_t feature, mode, nan_is_true, links[2];  // The true link comes first.
};

// For each mode, a bit for the outcomes that satisfy it: 1 less, 2 equal, 4 greater, 8 unordered.
constexpr uint8_t kSatisfying[] = {1 | 2, 1, 4 | 2, 4, 2, 1 | 4 | 8};

struct Tables {
  const Branch* branches;
  const int32_t *leaf_starts, *targets;
  const double *thresholds, *weights;

  template <typename T>
  int32_t next(int32_t link, const T* row) const {
    const Branch& branch = branches[link];
    const double value = row[branch.feature], threshold = thresholds[link];
    const int outcome = (value < threshold) | (value == threshold) << 1 | (value > threshold) << 2 |
                        std::isnan(value) << 3;
    const int satisfying = kSatisfying[branch.mode] | branch.nan_is_true << 3;
    return branch.links[(outcome & satisfying) == 0];
  }
};

class Forest final : public Step {
 public:
  explicit Forest(const Attributes& attributes)
      : aggregate_(Aggregate(attributes.choice("aggregate", {"AVERAGE", "SUM", "MIN", "MAX"}))),
        targets_(attributes.integer("targets")),
        features_(attributes.integer("features")) {}

  void run(Call& call) const override {
    call.input(0).type == ElementType::Float32 ? run_as<float>(call) : run_as<double>(call);
  }

 private:
  template <typename T>
  void run_as(Call& call) const {
    const Slot& x = call.input(0);
    if (x.rank() != 1 && x.rank() != 2) refuse("the input must have one or two axes");
    const int64_t rows = x.rank() == 2 ? x.shape[0] : 1, width = x.shape[x.rank() - 1];
    if (width < features_) refuse("its trees read ", features_, " features, but got ", width);
    const Slot& roots = call.input(1);
    const std::span trees(roots.data<int32_t>(), roots.size);
    const Tables tables{reinterpret_cast<const Branch*>(call.input(2).data<int32_t>()),
                        call.input(3).data<int32_t>(), call.input(4).data<int32_t>(),
                        call.input(5).data<double>(), call.input(6).data<double>()};
    const int64_t shape[] = {rows, targets_};
    double* scores = call.output(0, ElementType::Float64, shape).data<double>();
    const T* data = x.data<T>();
    parallel_for(call.threads(), rows, kRowBlock, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row += kRowBlock) {
        score(tables, trees, data + row * width, std::min(kRowBlock, end - row), width,
              scores + row * targets_);
      }
    });
  }

  template <typename T>
  void score(const Tables& tables, std::span<const int32_t> trees, const T* x, int64_t rows,
             int64_t width, double* scores) const {
    // A minimum or maximum starts as NaN, which fmin and fmax pass over.
    const bool adds = aggregate_ == Aggregate::Sum || aggregate_ == Aggregate::Average;
    const std::span all(scores, rows * targets_);
    std::ranges::fill(all, adds ? 0 : std::numeric_limits<double>::quiet_NaN());
    for (const int32_t root : trees) {
      int32_t links[kRowBlock];
      std::fill_n(links, rows, root);
      for (bool walking = root >= 0; walking;) {
        walking = false;
        for (int64_t row = 0; row < rows; ++row) {
          if (links[row] >= 0) links[row] = tables.next(links[row], x + row * width);
          walking |= links[row] >= 0;
        }
      }
      for (int64_t row = 0; row < rows; ++row) {
        const int32_t* votes = tables.leaf_starts + ~links[row];
        for (int32_t vote = votes[0]; vote < votes[1]; ++vote) {
          double& total = scores[row * targets_ + tables.targets[vote]];
          const double weight = tables.weights[vote];
          total = adds                           ? total + weight
                  : aggregate_ == Aggregate::Min ? std::fmin(total, weight)
                                                 : std::fmax(total, weight);
        }
      }
    }
    for (double& total : all) {
      if (aggregate_ == Aggregate::Average && !trees.empty()) total /= trees.size();
      if (!adds && std::isnan(total)) total = 0;
    }
  }

  Aggregate aggregate_;
  int64_t targets_, features_;
};

const Registration kForest("Forest", make<Forest>);

}  // namespace
}  // namespace ortcore::cpu

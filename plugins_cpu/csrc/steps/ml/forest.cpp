// Walks decision trees, whose links ortcore_cpu/_forest.py has checked.
// docs/internals/classical-models.md explains the tables.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "engine/helper.h"
#include "engine/step.h"
#include "parallel/parallel_for.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {
namespace {

// How many walks advance together. Each is a chain of dependent loads, which the core overlaps.
constexpr int kWalks = 16;
// A block of rows goes down one tree before the next, so that the tree stays in the cache.
constexpr int64_t kMostBlockRows = 512, kMostBlockKeys = 1 << 15;

// Keys are in the order of the numbers that they stand for, and neighbouring numbers have
// neighbouring keys. NaN is 0, and no number has the keys 1 and `kLastKey`.
template <typename T>
using Key = std::conditional_t<std::is_same_v<T, float>, uint32_t, uint64_t>;
template <typename T>
constexpr Key<T> kLastKey = std::numeric_limits<Key<T>>::max();

template <typename T>
Key<T> key_of(T value) {
  constexpr Key<T> kSign = kLastKey<T> / 2 + 1;
  const Key<T> bits = std::bit_cast<Key<T>>(value), negative = -Key<T>(bits >= kSign);
  const Key<T> signed_magnitude = ((bits & ~kSign) ^ negative) - negative;
  return std::isnan(value) ? 0 : kSign + signed_magnitude;
}

// A walk goes to the node `next` if its key is one of `first` to `first + span`, which may wrap
// around, and otherwise to that node's sibling. `column` says where the feature's keys start. A
// leaf spans every key and is its own `next`, so a walk that has ended stays there. Its `first` is
// its first vote.
//
// The table is an array of words, and a node's address is the index of its first. The words of two
// siblings alternate, so that a comparison's carry is all that is added to `next`.
enum Word : size_t { kFirst = 0, kSpan = 2, kColumn = 4, kNext = 6, kPairWords = 8 };

constexpr size_t address_of(size_t node) { return node / 2 * kPairWords + node % 2; }

struct Vote {
  double weight;
  int32_t target, is_last;
};

enum class Mode : int32_t { AtMost, Below, AtLeast, Above, Equal, Unequal };

struct Branch {
  int32_t feature;
  Mode mode;
  int32_t nan_is_true, links[2];  // The true link comes first.
};

// Returns the first and last key for which a branch is true.
template <typename T>
std::pair<Key<T>, Key<T>> true_keys(const Branch& branch, double threshold) {
  const T nearest = T(threshold);
  const Key<T> key = key_of(nearest);
  const Key<T> at_most = key - (nearest > threshold), below = key - (nearest >= threshold);
  const Key<T> lowest = branch.nan_is_true ? 0 : 1, highest = branch.nan_is_true ? 0 : kLastKey<T>;
  const bool has_equal = nearest == threshold;
  if (branch.mode == Mode::Unequal) {
    return has_equal ? std::pair(key + 1, key - 1) : std::pair(Key<T>(0), kLastKey<T> - 1);
  }
  if (branch.mode == Mode::Equal && has_equal) return {key, key};
  if (branch.mode == Mode::Equal || std::isnan(threshold)) return {lowest, lowest};
  if (branch.mode == Mode::AtMost) return {lowest, at_most};
  if (branch.mode == Mode::Below) return {lowest, below};
  return {(branch.mode == Mode::Above ? at_most : below) + 1, highest};
}

template <typename T>
std::span<T> as_span(std::span<std::byte> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// The roots come first. Each branch then has a pair of nodes, which are its two children.
template <typename T>
void pack_nodes(Helper::Arrays arrays, bool has_double_thresholds) {
  const auto roots = as_span<const int32_t>(arrays[0]);
  const auto branches = as_span<const Branch>(arrays[1]);
  const auto features = as_span<const int32_t>(arrays[2]);
  const auto first_votes = as_span<const int32_t>(arrays[3]);
  const auto floats = as_span<const float>(arrays[4]);
  const auto doubles = as_span<const double>(arrays[4]);
  const auto words = as_span<Key<T>>(arrays[5]);
  const size_t first_child = roots.size() + roots.size() % 2;
  const size_t count = first_child + 2 * branches.size();
  if ((has_double_thresholds ? doubles.size() : floats.size()) != branches.size() ||
      words.size() != address_of(count) ||
      std::max(words.size(), features.size() * kWalks) > UINT32_MAX) {
    refuse("A forest's tables do not fit each other, or have more than 2^32 entries.");
  }
  std::ranges::fill(words.first(address_of(first_child)), 0);
  const bool reads_all = features.empty() || features.back() == std::ssize(features) - 1;
  const auto write = [&](size_t number, int32_t link) {
    Key<T>* node = &words[address_of(number)];
    if (link < 0) {
      node[kFirst] = first_votes[~link];
      node[kSpan] = kLastKey<T>;
      node[kColumn] = 0;
      node[kNext] = address_of(number);
      return;
    }
    const double threshold = has_double_thresholds ? doubles[link] : floats[link];
    const auto [first, last] = true_keys<T>(branches[link], threshold);
    const size_t feature = branches[link].feature;
    const size_t column =
        reads_all ? feature
                  : std::ranges::lower_bound(features, int32_t(feature)) - features.begin();
    node[kFirst] = first;
    node[kSpan] = last - first;
    node[kColumn] = column * kWalks;
    node[kNext] = address_of(first_child + 2 * size_t(link));
  };
  for (size_t tree = 0; tree < roots.size(); ++tree) write(tree, roots[tree]);
  for (size_t child = 0; child < 2 * branches.size(); ++child) {
    write(first_child + child, branches[child / 2].links[child % 2]);
  }
}

int64_t pack_forest(Helper::Arrays arrays, const Attributes& settings) {
  if (arrays.size() != 6) refuse("pack_forest takes 6 arrays, not ", arrays.size(), ".");
  dispatch(kFloats, ElementType(settings.integer("type")),
           [&]<typename T>(T) { pack_nodes<T>(arrays, settings.flag("double_thresholds")); });
  return 0;
}

// Takes each walk down one level, with no branch, and returns whether all are then at leaves. The
// walks are of consecutive rows if `kRowStep` is 1, and of one row if it is 0. Inlined, it would
// keep more values from one level to the next than there are registers.
template <size_t kRowStep, typename Key>
[[gnu::noinline]] bool descend(const Key* nodes, const Key* keys, Key* walks) {
  constexpr Key kAll = std::numeric_limits<Key>::max();
  Key spans = kAll;
#pragma GCC unroll 16
  for (size_t walk = 0; walk < kWalks; ++walk) {
    const size_t at = walks[walk];
    const Key key = keys[nodes[at + kColumn] + walk * kRowStep];
    const Key next = nodes[at + kNext] + (key - nodes[at + kFirst] > nodes[at + kSpan]);
    walks[walk] = next;
    spans &= nodes[size_t(next) + kSpan];
  }
  return spans == kAll;
}

class Forest final : public Step {
 public:
  explicit Forest(const Attributes& attributes)
      : aggregate_(Aggregate(attributes.choice("aggregate", {"AVERAGE", "SUM", "MIN", "MAX"}))),
        targets_(attributes.integer("targets")),
        trees_(attributes.integer("trees")),
        features_(attributes.integers("features")) {}

  void run(Call& call) const override {
    dispatch(kFloats, call.input(0).type, [&]<typename T>(T) { run_as<T>(call); });
  }

 private:
  enum class Aggregate { Average, Sum, Min, Max };

  template <typename T>
  struct Tables {
    const Key<T>* nodes;
    const Vote* votes;
  };

  template <typename T>
  void run_as(Call& call) const {
    const Slot& x = call.input(0);
    if (x.rank() != 1 && x.rank() != 2) refuse("the input must have one or two axes");
    const int64_t rows = x.rank() == 2 ? x.shape[0] : 1, width = x.shape.back();
    if (!features_.empty() && width <= features_.back()) {
      refuse("its trees read ", features_.back() + 1, " features, but got ", width);
    }
    const Tables<T> tables{reinterpret_cast<const Key<T>*>(call.input(1).bytes),
                           reinterpret_cast<const Vote*>(call.input(2).bytes)};
    double* scores = call.output(0, ElementType::Float64, Shape{rows, targets_}).data<double>();
    const int64_t threads = rows > kWalks ? thread_count(call.threads()) : 1;
    const int64_t wanted = std::min({rows / threads, kMostBlockRows, kMostBlockKeys / columns()});
    const int64_t block = std::max<int64_t>(wanted / kWalks, 1) * kWalks;
    Key<T>* scratch = call.scratch<Key<T>>(threads * block * columns());
    const T* data = x.data<T>();
    parallel_for(threads, rows, block, [&](int64_t begin, int64_t end, int slot) {
      Key<T>* keys = scratch + slot * block * columns();
      for (int64_t row = begin; row < end; row += block) {
        const int64_t count = std::min(block, end - row);
        write_keys(data + row * width, count, width, keys);
        score(tables, keys, count, scores + row * targets_);
      }
    });
  }

  // A leaf reads the first column, so there is always one.
  int64_t columns() const { return std::max<int64_t>(features_.size(), 1); }
  // Each group of `kWalks` rows has its keys feature by feature.
  int64_t keys_of_row(int64_t row) const { return (row - row % kWalks) * columns() + row % kWalks; }

  template <typename T>
  void write_keys(const T* x, int64_t rows, int64_t width, Key<T>* keys) const {
    for (int64_t row = 0; row < rows; ++row, x += width) {
      Key<T>* to = keys + keys_of_row(row);
      *to = 0;
      for (size_t n = 0; n < features_.size(); ++n) to[n * kWalks] = key_of(x[features_[n]]);
    }
  }

  // Whole groups of rows go down one tree together, and each other row goes down several trees.
  // A row collects its votes in the order of the trees either way, so it gets the same scores.
  template <typename T>
  void score(Tables<T> tables, const Key<T>* keys, int64_t rows, double* scores) const {
    // A minimum or maximum starts as NaN, which fmin and fmax pass over.
    const bool adds = aggregate_ == Aggregate::Sum || aggregate_ == Aggregate::Average;
    const std::span all(scores, rows * targets_);
    std::ranges::fill(all, adds ? 0 : std::numeric_limits<double>::quiet_NaN());
    const int64_t grouped = rows - rows % kWalks;
    Key<T> walks[kWalks];
    for (int64_t tree = 0; grouped && tree < trees_; ++tree) {
      check_stop();
      for (int64_t row = 0; row < grouped; row += kWalks) {
        std::ranges::fill(walks, address_of(tree));
        while (!descend<1>(tables.nodes, keys + row * columns(), walks)) continue;
        collect(tables, std::span(walks), scores + row * targets_, targets_);
      }
    }
    for (int64_t row = grouped; row < rows; ++row) {
      for (int64_t tree = 0; tree < trees_; tree += kWalks) {
        check_stop();
        const int count = std::min<int64_t>(kWalks, trees_ - tree);
        for (int n = 0; n < kWalks; ++n) walks[n] = address_of(tree + (n < count ? n : 0));
        while (!descend<0>(tables.nodes, keys + keys_of_row(row), walks)) continue;
        collect(tables, std::span(walks, count), scores + row * targets_, 0);
      }
    }
    for (double& total : all) {
      if (aggregate_ == Aggregate::Average && trees_) total /= trees_;
      if (!adds && std::isnan(total)) total = 0;
    }
  }

  template <typename T>
  void collect(Tables<T> tables, std::span<const Key<T>> leaves, double* scores,
               int64_t stride) const {
    const auto combine_with = [&](auto combine) {
      for (const size_t leaf : leaves) {
        const Vote* vote = tables.votes + tables.nodes[leaf + kFirst];
        do {
          scores[vote->target] = combine(scores[vote->target], vote->weight);
        } while (!vote++->is_last);
        scores += stride;
      }
    };
    if (aggregate_ == Aggregate::Sum || aggregate_ == Aggregate::Average) {
      return combine_with(std::plus<>());
    }
    combine_with([&](double a, double b) {
      return aggregate_ == Aggregate::Min ? std::fmin(a, b) : std::fmax(a, b);
    });
  }

  Aggregate aggregate_;
  int64_t targets_, trees_;
  std::vector<int64_t> features_;  // Those that the trees read, in ascending order.
};

const Helper kPackForest("pack_forest", pack_forest);
const Registration kForest("Forest", make<Forest>);

}  // namespace
}  // namespace ortcore::cpu

// TfIdfVectorizer over integers. Strings are first turned into numbers, by a step of text.cpp.
#include <algorithm>
#include <unordered_map>

#include "engine/hashing.h"
#include "engine/step.h"

namespace ortcore::cpu {
namespace {

// The pool's n-grams, as a tree of their prefixes.
class Pool {
 public:
  struct Prefix {
    int64_t id = 0;     // The empty prefix has 0.
    int64_t gram = -1;  // Its number, if it is a whole n-gram.
  };

  void add(Dimensions items) {
    Prefix empty, *prefix = &empty;
    for (const int64_t item : items) {
      const Prefix fresh = {int64_t(longer_.size()) + 1};
      prefix = &longer_.try_emplace({prefix->id, item}, fresh).first->second;
    }
    prefix->gram = size_++;
  }

  size_t size() const { return size_; }
  // Returns null if no n-gram has this prefix.
  const Prefix* extend(int64_t id, int64_t item) const {
    const auto found = longer_.find({id, item});
    return found == longer_.end() ? nullptr : &found->second;
  }

 private:
  using Key = std::pair<int64_t, int64_t>;
  struct Hash {
    size_t operator()(const Key& key) const noexcept {
      // The low bits stay as they are, so that words' consecutive numbers never collide.
      const uint64_t id = key.first, item = key.second;
      return item + scrambled((item >> 16) ^ (id * 0x9e3779b97f4a7c15));
    }
  };

  std::unordered_map<Key, Prefix, Hash> longer_;
  size_t size_ = 0;
};

class TfIdfVectorizer final : public Step {
 public:
  explicit TfIdfVectorizer(const Attributes& attributes)
      : mode_(Mode(attributes.choice("mode", {"TF", "IDF", "TFIDF"}))),
        shortest_(attributes.integer("min_gram_length")),
        longest_(attributes.integer("max_gram_length")),
        most_skipped_(attributes.integer("max_skip_count")),
        columns_(attributes.integers("ngram_indexes")),
        weights_(attributes.reals("weights")) {
    if (shortest_ < 1 || most_skipped_ < 0) {
      refuse("min_gram_length must be positive and max_skip_count 0 or more, but they are ",
             shortest_, " and ", most_skipped_);
    }
    if (longest_ < shortest_) {
      refuse("max_gram_length is ", longest_, ", less than the min_gram_length of ", shortest_);
    }
    fill_pool(attributes.integers("pool_int64s"), attributes.integers("ngram_counts"));
    if (weights_.empty()) weights_.assign(pool_.size(), 1);
    if (columns_.empty() || columns_.size() != pool_.size() || weights_.size() != pool_.size() ||
        std::ranges::min(columns_) < 0) {
      refuse("it has ", pool_.size(), " n-grams in its pool, and needs as many weights and ",
             "indexes of 0 or more, but has ", weights_.size(), " and ", columns_.size());
    }
    width_ = checked_add(std::ranges::max(columns_), 1);
  }

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() > 2) refuse("the input must have the shape [C] or [N, C]");
    const int64_t rows = x.rank() == 2 ? x.shape[0] : 1, length = x.rank() ? x.shape.back() : 1;
    const int64_t* items = x.data<int64_t>();
    Slot& y = call.output(0, ElementType::Float32,
                          x.rank() == 2 ? Shape{rows, width_} : Shape(1, width_));
    std::fill_n(y.data<float>(), y.size, 0.f);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t skipped = 0; skipped <= most_skipped_ && skipped < length; ++skipped) {
        count(call, std::span(items + row * length, length), skipped + 1,
              y.data<float>() + row * width_);
      }
    }
  }

 private:
  enum class Mode { Tf, Idf, TfIdf };

  void fill_pool(Dimensions items, Dimensions starts) {
    for (size_t length = 1; length <= starts.size(); ++length) {
      const int64_t size = items.size(), start = starts[length - 1];
      const int64_t end = length < starts.size() ? starts[length] : size;
      if (start < 0 || end < start || end > size || (end - start) % length) {
        refuse("ngram_counts ", starts, " does not divide a pool of ", size, " into n-grams");
      }
      for (int64_t at = start; at < end; at += length) pool_.add(items.subspan(at, length));
    }
  }

  void count(Call& call, Dimensions row, size_t step, float* y) const {
    // Skips make no difference to a unigram, so it is counted only once.
    const int64_t shortest = std::max<int64_t>(shortest_, step > 1 ? 2 : 1);
    for (size_t first = 0; first < row.size(); ++first) {
      if (first % 256 == 0) call.poll();
      int64_t id = 0, length = 1;
      for (size_t at = first; at < row.size() && length <= longest_; at += step, ++length) {
        const Pool::Prefix* prefix = pool_.extend(id, row[at]);
        if (!prefix) break;
        id = prefix->id;
        if (length < shortest || prefix->gram < 0) continue;
        const float weight = mode_ == Mode::Tf ? 1 : weights_[prefix->gram];
        float& total = y[columns_[prefix->gram]];
        total = mode_ == Mode::Idf ? weight : total + weight;
      }
    }
  }

  Mode mode_;
  int64_t shortest_, longest_, most_skipped_, width_;
  std::vector<int64_t> columns_;
  std::vector<double> weights_;
  Pool pool_;
};

const Registration kTfIdfVectorizer("TfIdfVectorizer", make<TfIdfVectorizer>);

}  // namespace
}  // namespace ortcore::cpu

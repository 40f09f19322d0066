// Einsum in float32, as a series of batched matmuls over strided views.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "engine/step.h"
#include "engine/strided.h"
#include "math/gemm.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Labels are numbered: upper-case letters, lower-case letters, then an ellipsis's axes from the
// last.
constexpr int64_t kLetters = 52, kLabels = 64, kEllipsis = -1;
using LabelSet = uint64_t;

LabelSet bit(int64_t label) { return LabelSet{1} << label; }

Shape read_term(std::string_view text) {
  Shape term;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c >= 'A' && c <= 'Z') {
      term.push_back(c - 'A');
    } else if (c >= 'a' && c <= 'z') {
      term.push_back(c - 'a' + 26);
    } else if (text.substr(at, 3) == "..." && !std::ranges::count(term, kEllipsis)) {
      term.push_back(kEllipsis);
      at += 2;
    } else {
      refuse("a term of the equation may hold only letters and one ellipsis");
    }
  }
  return term;
}

Shape with_ellipsis_of(int64_t axes, const Shape& term) {
  Shape labels;
  for (const int64_t label : term) {
    if (label != kEllipsis) labels.push_back(label);
    for (int64_t n = axes; label == kEllipsis && n-- > 0;) labels.push_back(kLetters + n);
  }
  return labels;
}

// An axis of size 1 is broadcast, and so has no label here.
struct Operand {
  const float* data = nullptr;
  LabelSet labels = 0;
  int64_t strides[kLabels] = {};
};

// One run's operands, and the sizes that they give the labels.
class Contraction {
 public:
  explicit Contraction(Call& call) : call_(call) { std::fill_n(sizes_, kLabels, 1); }

  void add(const Slot& x, const Shape& labels) {
    Operand& operand = operands_.emplace_back(x.data<float>());
    const Shape strides = x.strides();
    for (size_t axis = 0; axis < x.rank(); ++axis) {
      const int64_t label = labels[axis], size = x.shape[axis];
      const int64_t earlier = x.shape[std::ranges::find(labels, label) - labels.begin()];
      if (size != earlier || (size != 1 && sizes_[label] != 1 && sizes_[label] != size)) {
        refuse("axis ", axis, " of input ", operands_.size() - 1, " has size ", size,
               ", but another with its label has ", size != earlier ? earlier : sizes_[label]);
      }
      if (size == 1) continue;
      sizes_[label] = size;
      operand.labels |= bit(label);
      operand.strides[label] += strides[axis];
    }
  }

  void finish(const Shape& result) {
    order_ = result;
    for (const int64_t label : result) wanted_ |= bit(label);
    for (int64_t label = 0; label < kLabels; ++label) {
      if (!(wanted_ & bit(label))) order_.push_back(label);
    }
    Slot& y = call_.output(0, ElementType::Float32, pick(sizes_, result));
    if (std::ranges::count(sizes_, 0)) return void(std::fill_n(y.data<float>(), y.size, 0.f));

    static constexpr float kOne = 1;
    for (size_t n = 0; n < operands_.size(); ++n) {
      const LabelSet kept = needed_besides(n, n);
      if (operands_[n].labels & ~kept) operands_[n] = contract(operands_[n], {&kOne}, kept);
    }
    while (operands_.size() > 1) {
      const auto [i, j] = smallest_pair();
      float* target = operands_.size() == 2 ? y.data<float>() : nullptr;
      operands_[i] = contract(operands_[i], operands_[j], needed_besides(i, j), target);
      operands_.erase(operands_.begin() + j);
      call_.poll();
    }
    if (operands_[0].data != y.data<float>()) gather(operands_[0], result, y.data<float>());
  }

 private:
  static Shape pick(const int64_t* by_label, const Shape& labels) {
    Shape picked;
    for (const int64_t label : labels) picked.push_back(by_label[label]);
    return picked;
  }

  Shape listed(LabelSet set) const {
    Shape labels;
    for (const int64_t label : order_) {
      if (set & bit(label)) labels.push_back(label);
    }
    return labels;
  }

  int64_t count(const Shape& labels) const { return element_count(pick(sizes_, labels)); }

  LabelSet needed_besides(size_t i, size_t j) const {
    LabelSet needed = wanted_;
    for (size_t n = 0; n < operands_.size(); ++n) {
      if (n != i && n != j) needed |= operands_[n].labels;
    }
    return needed;
  }

  // Only the first few operands are searched, so that this stays cheap however many there are.
  std::pair<size_t, size_t> smallest_pair() const {
    std::pair<size_t, size_t> best = {0, 1};
    double least = HUGE_VAL;
    for (size_t j = 1; j < std::min<size_t>(operands_.size(), 8); ++j) {
      for (size_t i = 0; i < j; ++i) {
        LabelSet set = (operands_[i].labels | operands_[j].labels) & needed_besides(i, j);
        double size = 1;
        for (; set; set &= set - 1) size *= sizes_[std::countr_zero(set)];
        if (size < least) least = size, best = {i, j};
      }
    }
    return best;
  }

  void gather(const Operand& x, const Shape& labels, float* to) const {
    gather_strided(reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(x.data),
                   sizeof(float), pick(sizes_, labels), pick(x.strides, labels), call_.threads());
  }

  Operand dense(const float* data, const Shape& labels) const {
    Operand operand = {data};
    const Shape strides = strides_of(pick(sizes_, labels));
    for (size_t n = 0; n < labels.size(); ++n) {
      operand.labels |= bit(labels[n]);
      operand.strides[labels[n]] = strides[n];
    }
    return operand;
  }

  // Returns the stride at which some labels can be merged into one axis, or 0 if they cannot.
  int64_t merged_stride(const Operand& x, const Shape& labels) const {
    for (size_t n = 1; n < labels.size(); ++n) {
      if (x.strides[labels[n - 1]] != x.strides[labels[n]] * sizes_[labels[n]]) return 0;
    }
    return labels.empty() ? 1 : x.strides[labels.back()];
  }

  // Replaces `x` with a copy, unless it can already be read as a batch of such matrices.
  Matrix as_matrices(Operand& x, Shape batch, const Shape& rows, const Shape& columns) const {
    const Matrix view = {x.data, merged_stride(x, rows), merged_stride(x, columns)};
    if (std::min(view.row_stride, view.column_stride) == 1) return view;
    batch.append(rows);
    batch.append(columns);
    float* copy = call_.scratch<float>(count(batch));
    gather(x, batch, copy);
    x = dense(copy, batch);
    return {copy, count(columns)};
  }

  // Sums over the labels that are not `kept`. Uses `target` if that is the right order for it.
  Operand contract(Operand a, Operand b, LabelSet kept, float* target = nullptr) const {
    const Shape batch = listed(a.labels & b.labels & kept);
    const Shape own = listed((a.labels ^ b.labels) & kept);
    if (!own.empty() && a.labels & bit(own.back())) std::swap(a, b);
    const Shape rows = listed(a.labels & ~b.labels & kept);
    const Shape columns = listed(b.labels & ~a.labels & kept);
    Shape depth = listed((a.labels | b.labels) & ~kept), labels = batch;
    std::ranges::sort(depth, std::greater(),
                      [&](int64_t n) { return a.strides[n] + b.strides[n]; });
    labels.append(rows);
    labels.append(columns);
    if (!target || !(labels == listed((a.labels | b.labels) & kept))) {
      target = call_.scratch<float>(count(labels));
    }
    Gemm first = {count(rows), count(columns), count(depth)};
    first.a = a.labels ? as_matrices(a, batch, rows, depth) : Matrix{a.data, 0, 0};
    first.b = b.labels ? as_matrices(b, batch, depth, columns) : Matrix{b.data, 0, 0};
    first.c = target;
    first.c_stride = first.columns;
    const auto locate = [&](int64_t index, Gemm& one) {
      one.c += index * one.rows * one.columns;
      for (size_t n = batch.size(); n-- > 0; index /= sizes_[batch[n]]) {
        one.a.data += index % sizes_[batch[n]] * a.strides[batch[n]];
        one.b.data += index % sizes_[batch[n]] * b.strides[batch[n]];
      }
    };
    if (first.rows * first.columns == 1) {
      const auto dots = [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) {
          Gemm one = first;
          locate(index, one);
          *one.c = dot(one);
        }
      };
      parallel_for(call_.threads(), count(batch), 8192 / first.depth + 1, dots);
    } else if (batch.empty()) {
      multiply(first, call_.threads());
    } else {
      multiply_batch(first, count(batch), locate, call_.threads());
    }
    return dense(target, labels);
  }

  static float dot(const Gemm& one) {
    double sums[4] = {};
    const auto term = [&](int64_t k) {
      return one.a.data[k * one.a.column_stride] * one.b.data[k * one.b.row_stride];
    };
    int64_t k = 0;
    for (; k + 4 <= one.depth; k += 4) {
      for (int lane = 0; lane < 4; ++lane) sums[lane] += term(k + lane);
    }
    for (; k < one.depth; ++k) sums[0] += term(k);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  Call& call_;
  std::vector<Operand> operands_;
  int64_t sizes_[kLabels];
  Shape order_;  // Every label, the result's first.
  LabelSet wanted_ = 0;
};

class Einsum final : public Step {
 public:
  explicit Einsum(const Attributes& attributes) {
    std::string text = attributes.text("equation");
    std::erase(text, ' ');
    const size_t arrow = std::min(text.find("->"), text.size());
    int uses[kLetters] = {};
    for (size_t start = 0, end; start <= arrow; start = end + 1) {
      end = std::min(text.find(',', start), arrow);
      terms_.push_back(read_term(text.substr(start, end - start)));
      for (const int64_t label : with_ellipsis_of(0, terms_.back())) ++uses[label];
    }
    if (arrow == text.size()) {
      result_.push_back(kEllipsis);
      for (int64_t label = 0; label < kLetters; ++label) {
        if (uses[label] == 1) result_.push_back(label);
      }
      return;
    }
    result_ = read_term(text.substr(arrow + 2));
    for (const int64_t label : with_ellipsis_of(0, result_)) {
      if (!std::exchange(uses[label], 0)) refuse("a label of the result is repeated or unknown");
    }
  }

  void run(Call& call) const override {
    if (call.input_count() != terms_.size()) {
      refuse("the equation has ", terms_.size(), " terms for ", call.input_count(), " inputs");
    }
    Contraction contraction(call);
    int64_t widest = 0;
    for (size_t n = 0; n < terms_.size(); ++n) {
      const Slot& x = call.input_in_any_layout(n);
      const bool is_open = std::ranges::count(terms_[n], kEllipsis);
      const int64_t letters = terms_[n].size() - is_open, others = int64_t(x.rank()) - letters;
      if (is_open && others > kLabels - kLetters) {
        refuse("the ellipsis of input ", n, " has ", others, " axes, where ", kLabels - kLetters,
               " is the most");
      }
      if (others < 0 || (others > 0 && !is_open)) {
        refuse("input ", n, " has ", x.rank(), " axes, but its term has ", letters, " letters");
      }
      widest = std::max(widest, others);
      contraction.add(x, with_ellipsis_of(others, terms_[n]));
    }
    contraction.finish(with_ellipsis_of(widest, result_));
  }

 private:
  std::vector<Shape> terms_;
  Shape result_;
};

const Registration kEinsum("Einsum", make<Einsum>);

}  // namespace
}  // namespace ortcore::cpu

// NonMaxSuppression. Among equal scores the first box wins, and a score of NaN comes last.
#include <algorithm>
#include <cmath>

#include "engine/step.h"
#include "parallel/parallel_for.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {
namespace {

struct Box {
  Box(const float* given, bool centred) {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = given[axis], b = given[axis + 2];
      // Corners come in any order, but a box of negative size is empty.
      low[axis] = centred ? a - b / 2 : std::min(a, b);
      high[axis] = centred ? a + b / 2 : std::max(a, b);
    }
    area = (high[0] - low[0]) * (high[1] - low[1]);
  }

  // The intersection over the union.
  float overlap(const Box& other) const {
    float shared = 1;
    for (int axis = 0; axis < 2; ++axis) {
      const float side =
          std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]);
      if (side <= 0) return 0;
      shared *= side;
    }
    return shared / (area + other.area - shared);
  }

  float low[2], high[2], area;
};

struct Candidate {
  float score;
  int64_t box;

  bool operator<(const Candidate& other) const {
    return score < other.score || (score == other.score && box > other.box);
  }
};

// Few of a detector's scores pass, so they are first counted a block at a time.
void find_candidates(std::span<const float> scores, float lowest, bool takes_all,
                     std::vector<Candidate>& found) {
  constexpr size_t kBlock = 32;
  found.clear();
  for (size_t first = 0; first < scores.size(); first += kBlock) {
    const size_t end = std::min(first + kBlock, scores.size());
    int passing = takes_all;
    for (size_t box = first; box < end; ++box) passing += scores[box] > lowest;
    for (size_t box = first; passing && box < end; ++box) {
      const float score = scores[box];
      if (takes_all || score > lowest)
        found.push_back({std::isnan(score) ? -HUGE_VALF : score, int64_t(box)});
    }
  }
}

class NonMaxSuppression final : public Step {
 public:
  explicit NonMaxSuppression(const Attributes& attributes)
      : centred_(attributes.flag("center_point_box")) {
    if (const int64_t form = attributes.integer("center_point_box", 0); form != centred_) {
      refuse("center_point_box is ", form, ", but must be 0 or 1");
    }
  }

  void run(Call& call) const override {
    const Slot &boxes = call.input(0), &scores = call.input(1);
    if (scores.rank() != 3 || !(boxes.shape == Shape{scores.shape[0], scores.shape[2], 4})) {
      refuse("it takes boxes of [N, B, 4] and scores of [N, classes, B]");
    }
    const int64_t classes = scores.shape[1], count = scores.shape[2];
    const int64_t most = call.has_input(2) ? std::min(call.input(2).integer(), count) : 0;
    const float overlap = call.has_input(3) ? call.input(3).scalar<float>() : 0;
    const bool takes_all = !call.has_input(4);
    const float lowest = takes_all ? 0 : call.input(4).scalar<float>();
    const float *all_boxes = boxes.data<float>(), *all_scores = scores.data<float>();

    std::vector<std::vector<int64_t>> chosen(most > 0 ? scores.shape[0] * classes : 0);
    parallel_for(call.threads(), chosen.size(), 8192 / (count + 1) + 1,
                 [&](int64_t begin, int64_t end) {
                   std::vector<Candidate> candidates;
                   for (int64_t line = begin; line < end; ++line) {
                     const float* row = all_scores + line * count;
                     find_candidates(std::span(row, count), lowest, takes_all, candidates);
                     chosen[line] =
                         choose(candidates, all_boxes + line / classes * count * 4, most, overlap);
                   }
                 });
    int64_t total = 0;
    for (const auto& some : chosen) total += some.size();
    int64_t* y = call.output(0, ElementType::Int64, Shape{total, 3}).data<int64_t>();
    for (size_t line = 0; line < chosen.size(); ++line) {
      for (const int64_t box : chosen[line])
        *y++ = line / classes, *y++ = line % classes, *y++ = box;
    }
  }

 private:
  std::vector<int64_t> choose(std::span<Candidate> heap, const float* boxes, size_t most,
                              float overlap) const {
    std::vector<int64_t> chosen;
    std::vector<Box> kept;
    std::make_heap(heap.begin(), heap.end());
    for (auto end = heap.end(); end != heap.begin() && kept.size() < most; --end) {
      if ((end - heap.begin()) % 64 == 0) check_stop();
      const int64_t best = heap.front().box;
      std::pop_heap(heap.begin(), end);
      const Box box(boxes + 4 * best, centred_);
      if (std::ranges::none_of(kept, [&](const Box& old) { return box.overlap(old) > overlap; })) {
        kept.push_back(box);
        chosen.push_back(best);
      }
    }
    return chosen;
  }

  bool centred_;
};

const Registration kNonMaxSuppression("NonMaxSuppression", make<NonMaxSuppression>);

}  // namespace
}  // namespace ortcore::cpu

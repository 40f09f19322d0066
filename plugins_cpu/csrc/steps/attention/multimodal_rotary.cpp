// MRotaryEmbedding: rotary embedding in which a token has a position in time, height and width.
#include <numeric>

#include "steps/attention/heads.h"

namespace ortcore::cpu {
namespace {

constexpr int kStreams = 3;

// Inputs: X, the positions as [3, batch, tokens], the cosines and the sines. Each angle takes its
// position from one of the three streams.
class MultimodalRotary final : public Step {
 public:
  explicit MultimodalRotary(const Attributes& attributes)
      : heads_(attributes.integer("num_heads", 0)),
        rotated_(attributes.integer("rotary_embedding_dim", 0)),
        sections_(Dimensions(attributes.integers("mrope_section"))),
        alternates_(attributes.flag("mrope_layout")),
        interleaved_(attributes.flag("interleaved")),
        scale_(static_cast<float>(attributes.real("scale", 1))) {
    if (sections_.size() != kStreams || sections_[0] < 0 || sections_[1] < 0 || sections_[2] < 0) {
      refuse("mrope_section is ", sections_, " where three sizes were expected");
    }
    pairs_ = checked_add(checked_add(sections_[0], sections_[1]), sections_[2]);
  }

  void run(Call& call) const override {
    const Slot &input = call.input(0), &positions = call.input(1);
    const Slot &cosines = call.input(2), &sines = call.input(3);
    const int64_t heads = input.rank() == 3 ? heads_ : 0;
    const HeadView x = HeadView::of("X", input, heads);
    const int64_t rotated = rotated_ ? rotated_ : x.depth;
    if (rotated % 2 || rotated / 2 != pairs_ || rotated > x.depth) {
      refuse("mrope_section is ", sections_, ", but it is to rotate ", rotated, " of a head's ",
             x.depth, " elements");
    }
    if (cosines.rank() != 2 || !(cosines.shape == sines.shape) || cosines.shape[1] < pairs_) {
      refuse("the cosines and the sines must both have the shape [positions, ", pairs_, "]");
    }
    if (const Shape wanted = {kStreams, x.batch, x.tokens}; !(positions.shape == wanted)) {
      refuse("position_ids has the shape ", positions.shape, " where ", wanted, " was expected");
    }
    const Slot& y = call.output_over({&input}, 0, input.type, input.shape);
    if (x.empty()) return;
    const int64_t tokens = x.batch * x.tokens;
    const int64_t* listed = positions.data<int64_t>();
    for (int64_t position : std::span(listed, positions.size)) {
      if (position < 0 || position >= cosines.shape[0]) {
        refuse("position ", position, " is out of range for a table of ", cosines.shape[0],
               " positions");
      }
    }

    // Each token gets its own row of angles, which all of its heads share.
    const auto gather = [&](const Slot& table) {
      const float* from = table.data<float>();
      float* rows = call.scratch<float>(tokens * pairs_);
      for (int64_t token = 0; token < tokens; ++token) {
        for (int64_t angle = 0; angle < pairs_; ++angle) {
          const int64_t position = listed[stream_of(angle) * tokens + token];
          rows[token * pairs_ + angle] = scale_ * from[position * table.shape[1] + angle];
        }
      }
      return rows;
    };
    int64_t* rows = call.scratch<int64_t>(tokens);
    std::iota(rows, rows + tokens, 0);
    const Rotation rotation = {gather(cosines), gather(sines), tokens,
                               pairs_,          pairs_,        interleaved_};
    rotation.apply(call, x, rows, HeadView::of("Y", y, heads));
  }

 private:
  int64_t stream_of(int64_t angle) const {
    if (alternates_) return angle / kStreams < sections_[angle % kStreams] ? angle % kStreams : 0;
    return (angle >= sections_[0]) + (angle >= sections_[0] + sections_[1]);
  }

  int64_t heads_, rotated_, pairs_;
  Shape sections_;
  bool alternates_, interleaved_;
  float scale_;
};

const Registration kMultimodalRotary("MRotaryEmbedding", make<MultimodalRotary>);

}  // namespace
}  // namespace ortcore::cpu

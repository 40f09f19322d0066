// CausalConvWithState: a depthwise convolution over the tokens, whose state is the last few inputs.
#include <algorithm>

#include "engine/elementwise.h"
#include "engine/step.h"
#include "kernels/elementwise.h"
#include "kernels/linear_attention.h"
#include "parallel/parallel_for.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {
namespace {

// Enough to stream well from memory, and few enough for a window to stay in the level 1 cache.
constexpr int64_t kStripChannels = 512;
constexpr int64_t kPositionsPerCheck = 256;

// Inputs: x, the weights as [taps, 1, channels], and the optional bias and past state.
//
// The result is [batch, channels, length], and so are x and the states. With `transposed`, x alone
// is [batch, length, channels]. With `channels_last`, all of them are [batch, length, channels...].
// Either way the kernel reads and writes channels-last memory.
class CausalConv final : public Step {
 public:
  explicit CausalConv(const Attributes& attributes)
      : dilation_(attributes.integer("dilation", 1)),
        is_transposed_(attributes.flag("transposed")),
        channels_last_(attributes.flag("channels_last")),
        has_swish_(attributes.choice("activation", {"none", "silu", "swish"}) != 0) {
    if (dilation_ < 1) refuse("dilation is ", dilation_, " where 1 or more was expected");
  }

  void run(Call& call) const override {
    const Layout layout = channels_last_ ? Layout::Plain : Layout::ChannelsLast;
    const size_t rank = call.input_in_any_layout(0).rank();
    if (channels_last_ ? rank < 3 : rank != 3) {
      refuse("the input has ", rank, " axes where 3 were expected");
    }
    const Slot &x = call.input(0, is_transposed_ ? Layout::Plain : layout), &w = call.input(1);
    const Slot *bias = call.optional_input(2), *past = call.optional_input(3);
    Shape shape = x.shape;
    if (is_transposed_) std::swap(shape[1], shape[2]);
    const size_t length_axis = channels_last_ ? 1 : 2;
    const int64_t batch = shape[0], length = shape[length_axis];
    const int64_t channels = channels_last_ ? product(shape.from(2)) : shape[1];
    if (w.rank() != 3 || w.shape[0] < 1 || w.shape[1] != 1 || w.shape[2] != channels) {
      refuse("the weight must have the shape [", channels, ", 1, taps], with one tap or more");
    }
    if (bias && !(bias->shape == Shape{channels})) {
      refuse("the bias has the shape ", bias->shape, ", but there are ", channels, " channels");
    }
    const int64_t taps = w.shape[0], kept = checked_multiply(taps - 1, dilation_);
    Shape state_shape = shape;
    state_shape[length_axis] = kept;
    if (past && !(past->shape == state_shape)) {
      refuse("past_state has the shape ", past->shape, " where ", state_shape, " was expected");
    }
    float* const y = call.output(0, x.type, shape, layout).data<float>();
    Slot& present =
        past ? call.output_in_place(1, *past, state_shape) : call.output(1, x.type, state_shape);
    if (batch == 0 || channels == 0) return;

    const float* const old_state = past ? past->data<float>() : nullptr;
    float* const new_state = present.data<float>();
    float* const histories = call.scratch<float>(present.size);
    const int64_t position_stride = channels_last_ ? channels : 1;
    const int64_t channel_stride = channels_last_ ? 1 : kept;
    const int64_t strips = (channels - 1) / kStripChannels + 1;
    const auto run_strips = [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t item = task / strips, left = task % strips * kStripChannels;
        const int64_t count = std::min(kStripChannels, channels - left);
        const int64_t first = item * length * channels + left;
        const int64_t state = item * kept * channels + left * channel_stride;
        float* const history = histories + item * kept * channels + left;
        for (int64_t position = 0; position < kept; ++position) {
          const int64_t at = state + position * position_stride;
          float* to = history + position * channels;
          for (int64_t i = 0; i < count; ++i) to[i] = past ? old_state[at + i * channel_stride] : 0;
        }
        const CausalStrip strip = {.channels = count,
                                   .stride = channels,
                                   .taps = taps,
                                   .dilation = dilation_,
                                   .history = history,
                                   .x = x.data<float>() + first,
                                   .weights = w.data<float>() + left,
                                   .bias = bias ? bias->data<float>() + left : nullptr,
                                   .y = y + first};
        convolve(strip, length);
        for (int64_t position = 0; position < kept; ++position) {
          const int64_t source = length + position;
          const float* from =
              source < kept ? history + source * channels : strip.x + (source - kept) * channels;
          float* to = new_state + state + position * position_stride;
          for (int64_t i = 0; i < count; ++i) to[i * channel_stride] = from[i];
        }
      }
    };
    const int64_t grain = kCostlyGrain / std::min(channels, kStripChannels) / (length + 1) + 1;
    parallel_for(call.threads(), batch * strips, grain, run_strips);
  }

 private:
  void convolve(const CausalStrip& strip, int64_t length) const {
    for (int64_t position = 0; position < length; ++position) {
      if ((position + 1) % kPositionsPerCheck == 0) check_stop();
      linear_attention_kernels().convolve(strip, position);
      float* row = strip.y + position * strip.stride;
      if (has_swish_) elementwise_kernels().unary({UnaryKind::Swish}, row, row, strip.channels);
    }
  }

  int64_t dilation_;
  bool is_transposed_, channels_last_, has_swish_;
};

const Registration kCausalConv("CausalConvWithState", make<CausalConv>);

}  // namespace
}  // namespace ortcore::cpu

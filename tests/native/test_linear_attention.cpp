#include "harness.h"
#include "kernels/linear_attention.h"

namespace ortcore::cpu::testing {
namespace {

constexpr int64_t kDepth = 5, kQueries = 2;

// Follows one column of the state through every token, and checks the strip's results for it.
void check_column(const StateStrip& s, int64_t column, const std::vector<float>& past) {
  double state[kDepth];
  for (int64_t i = 0; i < kDepth; ++i) state[i] = past[i * s.head_width + column];
  for (int64_t t = 0; t < s.tokens; ++t) {
    const float* key = s.k.from(t, 0).data;
    double retrieved = 0, update = *s.v.from(t, column).data;
    for (int64_t i = 0; i < kDepth; ++i)
      retrieved += key[i] * (state[i] *= *s.decay.from(t, i).data);
    if (s.beta.data) update = s.beta.data[t] * (update - retrieved);
    for (int64_t i = 0; i < kDepth; ++i) state[i] += key[i] * update;
    for (int64_t query = 0; query < kQueries; ++query) {
      double sum = 0;
      for (int64_t i = 0; i < kDepth; ++i) sum += *s.q.from(t, query * kDepth + i).data * state[i];
      check_near(s.output[t * s.output_stride + query * s.head_width + column], sum / 2, 1e-5);
    }
  }
  for (int64_t i = 0; i < kDepth; ++i)
    check_near(s.present[i * s.head_width + column], state[i], 1e-5);
}

TEST(kernels, linear_attention_updates_a_state_in_place) {
  const LinearAttentionKernels& kernels = linear_attention_kernels();
  for (int64_t tokens : {1, 2, 5}) {
    for (int64_t columns : {1, kernels.strip_width - 1, kernels.strip_width}) {
      for (bool has_beta : {false, true}) {
        describe({tokens, columns, has_beta});
        const auto q = random_floats(tokens * kQueries * kDepth),
                   k = random_floats(tokens * kDepth);
        const auto v = random_floats(tokens * columns), decay = random_floats(tokens * kDepth);
        const auto beta = random_floats(tokens), past = random_floats(kDepth * columns);
        std::vector<float> state = past, output(tokens * kQueries * columns);
        std::vector<float> scratch(kDepth * kernels.strip_width);
        const StateStrip strip = {.tokens = tokens,
                                  .depth = kDepth,
                                  .columns = columns,
                                  .queries = kQueries,
                                  .q = {q.data(), kQueries * kDepth},
                                  .k = {k.data(), kDepth},
                                  .v = {v.data(), columns},
                                  .decay = {decay.data(), kDepth},
                                  .beta = {has_beta ? beta.data() : nullptr, 1},
                                  .scale = 0.5f,
                                  .output = output.data(),
                                  .output_stride = kQueries * columns,
                                  .head_width = columns,
                                  .past = state.data(),
                                  .present = state.data()};
        kernels.advance(strip, scratch.data());
        for (int64_t column = 0; column < columns; ++column) check_column(strip, column, past);
      }
    }
  }
}

TEST(kernels, causal_convolution_reads_its_history_and_then_its_input) {
  constexpr int64_t kTaps = 3, kDilation = 2, kPast = 4, kLength = 6;
  for (int64_t channels : {1, 16, 19}) {
    describe({channels});
    const auto history = random_floats(kPast * channels), x = random_floats(kLength * channels);
    const auto weights = random_floats(kTaps * channels), bias = random_floats(channels);
    std::vector<float> y(x.size()), joined = history;
    joined.insert(joined.end(), x.begin(), x.end());
    const CausalStrip strip = {channels, channels,       kTaps,       kDilation, history.data(),
                               x.data(), weights.data(), bias.data(), y.data()};
    for (int64_t position = 0; position < kLength; ++position) {
      linear_attention_kernels().convolve(strip, position);
    }
    for (int64_t i = 0; i < kLength * channels; ++i) {
      double sum = bias[i % channels];
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        sum += weights[tap * channels + i % channels] * joined[i + tap * kDilation * channels];
      }
      check_near(y[i], sum, 1e-6);
    }
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

#include <algorithm>

#include "harness.h"
#include "kernels/channels.h"
#include "math/convolution.h"

namespace ortcore::cpu::testing {
namespace {

WindowAxis axis(int64_t input, int64_t kernel, int64_t stride, int64_t dilation, int64_t pad,
                bool transposed = false) {
  const int64_t span = (kernel - 1) * dilation + 1;
  const int64_t output =
      transposed ? (input - 1) * stride + span - 2 * pad : (input + 2 * pad - span) / stride + 1;
  return {input, output, kernel, stride, dilation, pad, pad};
}

// Calls visit(input pixel, output pixel, tap) for each pair that a tap joins, over two images.
template <typename Visit>
void for_each_pair(const WindowAxis& h, const WindowAxis& w, bool transposed, Visit visit) {
  const auto near = [=](const WindowAxis& a) { return transposed ? a.input : a.output; };
  const auto far = [=](const WindowAxis& a) { return transposed ? a.output : a.input; };
  for (int64_t pixel = 0; pixel < 2 * near(h) * near(w); ++pixel) {
    for (int64_t tap = 0; tap < h.kernel * w.kernel; ++tap) {
      const int64_t y = h.source(pixel / near(w) % near(h), tap / w.kernel);
      const int64_t x = w.source(pixel % near(w), tap % w.kernel);
      if (y < 0 || y >= far(h) || x < 0 || x >= far(w)) continue;
      const int64_t other = (pixel / near(w) / near(h) * far(h) + y) * far(w) + x;
      transposed ? visit(pixel, other, tap) : visit(other, pixel, tap);
    }
  }
}

void check_convolution(FilterShape filters, WindowAxis h, WindowAxis w, UnaryKind kind,
                       bool sparse = false) {
  filters.taps = h.kernel * w.kernel;
  const int64_t groups = filters.groups, inputs = filters.inputs, outputs = filters.outputs;
  describe(
      {groups, inputs, outputs, filters.taps, filters.transposed, filters.winograd, int(kind)});
  const int64_t channels = groups * outputs, size = 2 * h.output * w.output * channels;
  auto x = random_floats(2 * h.input * w.input * groups * inputs);
  // The first image stays dense, and the second is nine tenths zeros.
  for (size_t i = x.size() / 2; sparse && i < x.size(); ++i) x[i] = x[i] > 0.8f ? x[i] : 0;
  const auto weights = random_floats(channels * inputs * filters.taps);
  const auto bias = random_floats(channels), addend = random_floats(size);
  std::vector<float> packed(packed_size(filters)), y = addend;
  pack_filters(filters, weights.data(), packed.data(), 2);
  Convolution convolution = {2, {WindowAxis{}, h, w}, filters, x.data(), packed.data()};
  const bool fused = kind != UnaryKind::Identity;
  if (fused) {
    convolution.bias = bias.data();
    convolution.addend = filters.adds_in_place() ? y.data() : addend.data();
  }
  std::vector<float> scratch(scratch_size(convolution, 2));
  convolution.y = y.data();
  convolution.activation.kind = kind;
  convolution.scratch = scratch.data();
  convolve(convolution, 2);

  std::vector<double> want(size);
  for_each_pair(h, w, filters.transposed, [&](int64_t from, int64_t to, int64_t tap) {
    for (int64_t m = 0; m < channels; ++m) {
      for (int64_t c = 0, first = m / outputs * inputs; c < inputs; ++c) {
        const int64_t filter =
            filters.transposed ? (first + c) * outputs + m % outputs : m * inputs + c;
        want[to * channels + m] +=
            double{x[from * groups * inputs + first + c]} * weights[filter * filters.taps + tap];
      }
    }
  });
  for (int64_t i = 0; i < size; ++i) {
    double sum = want[i] + (fused ? double{bias[i % channels]} + addend[i] : 0);
    if (kind == UnaryKind::Relu) sum = std::max(sum, 0.0);
    check_near(y[i], kind == UnaryKind::Neg ? -sum : sum, filters.winograd ? 4e-5 : 2e-5);
  }
}

// None; one that is applied in registers; and one that is not.
constexpr UnaryKind kActivations[] = {UnaryKind::Identity, UnaryKind::Relu, UnaryKind::Neg};

TEST(kernels, convolutions_of_every_panel_width) {
  int turn = 0;
  for (int64_t outputs : {1, 3, 8, 12, 16, 23, 32, 48, 64, 70, 80, 101}) {
    for (bool transposed : {false, true}) {
      for (int64_t inputs : {3, 37}) {
        const FilterShape filters = {1 + turn % 5 / 4, inputs, outputs, 0, transposed};
        check_convolution(filters, axis(3, 2, 1 + turn % 2, 2, 1, transposed),
                          axis(4 + turn % 7, 3, 2, 1, 1, transposed), kActivations[turn % 3]);
        ++turn;
      }
    }
  }
}

TEST(kernels, convolutions_that_skip_zeros) {
  int turn = 0;
  for (int64_t inputs : {32, 37, 64, 65, 127, 128, 150}) {
    for (int64_t outputs : {8, 40, 80}) {
      check_convolution({1 + turn % 2, inputs, outputs}, axis(5, 1 + turn % 2, 1, 1, 0),
                        axis(9 + turn % 7, 1, 1, 1, turn % 2), kActivations[turn % 3], true);
      ++turn;
    }
  }
}

// The search for zeros pauses ever longer over the dense image, and resumes in the sparse one. The
// widths give blocks of several heights, most of them not a whole number of tiles.
TEST(kernels, convolutions_of_many_blocks) {
  int turn = 0;
  for (int64_t width : {7, 14, 29, 97, 401}) {
    for (int64_t outputs : {16, 24, 96}) {
      const FilterShape filters = {1 + turn % 2, 33, outputs, 0, turn % 4 == 2};
      check_convolution(filters, axis(7, 1, 1, 1, 0), axis(width, 1, 1, 1, 0),
                        kActivations[(turn + turn / 3) % 3], true);
      ++turn;
    }
  }
}

// The blocks of a 1 x 1 convolution share their tables, but not if it pads or has a stride.
TEST(kernels, convolutions_that_are_nearly_pointwise) {
  const WindowAxis plain = axis(40, 1, 1, 1, 0);
  const WindowAxis cropped = {40, 40, 1, 1, 1, 1, -1}, padded_after = {40, 41, 1, 1, 1, 0, 1};
  for (const WindowAxis& other :
       {axis(40, 1, 2, 1, 0), axis(40, 1, 1, 1, 1), cropped, padded_after}) {
    check_convolution({1, 5, 7}, plain, other, UnaryKind::Relu);
    check_convolution({1, 5, 7}, other, plain, UnaryKind::Relu);
  }
}

TEST(kernels, depthwise_convolutions) {
  int turn = 0;
  for (int64_t channels : {3, 16, 37, 70}) {
    for (int64_t kernel : {2, 3, 5, 7}) {
      for (int64_t stride : {1, 2}) {
        check_convolution({channels, 1, 1}, axis(4, 3, 1, 1, 1), axis(29, kernel, stride, 1, 2),
                          kActivations[turn++ % 3]);
      }
    }
  }
}

TEST(kernels, depthwise_tiles_stop_at_both_edges) {
  int turn = 0;
  for (int64_t kernel : {3, 5, 7}) {
    for (int64_t stride : {1, 2}) {
      for (int64_t pad = 0; pad <= kernel; ++pad) {
        for (int64_t width : {1, 7, 8, 10, 19}) {
          if (width + 2 * pad < kernel) continue;
          check_convolution({17, 1, 1}, axis(2, 2, 1, 1, 0), axis(width, kernel, stride, 1, pad),
                            kActivations[turn++ % 3]);
        }
      }
    }
  }
}

// Without an addend, a window of at most 3 x 3 has a kernel of its own. An infinite tap shows that
// padding is skipped, and a NaN that no pixel reaches beyond its windows.
TEST(kernels, small_depthwise_windows_with_a_bias_and_values_that_are_not_finite) {
  constexpr int64_t kChannels = 53;  // On AVX-512: a pair of vectors, one, and a part of one.
  const FilterShape filters = {kChannels, 1, 1, 9};
  auto weights = random_floats(9 * kChannels);
  weights[0] = weights[17] = kInf;
  const auto bias = random_floats(kChannels);
  std::vector<float> packed(packed_size(filters));
  pack_filters(filters, weights.data(), packed.data(), 2);
  int turn = 0;
  for (int64_t stride : {1, 2}) {
    for (int64_t pad : {0, 1, 2}) {
      for (int64_t width : {1, 2, 3, 8, 135}) {
        if (width + 2 * pad < 3) continue;
        describe({stride, pad, width});
        const WindowAxis h = axis(3, 3, stride, 1, pad), w = axis(width, 3, stride, 1, pad);
        auto x = random_floats(2 * 3 * width * kChannels);
        x[x.size() / 3] = kNan;
        std::vector<float> y(2 * h.output * w.output * kChannels);
        const UnaryKind kind = kActivations[turn++ % 3];
        convolve({2,
                  {WindowAxis{}, h, w},
                  filters,
                  x.data(),
                  packed.data(),
                  bias.data(),
                  nullptr,
                  y.data(),
                  {kind}},
                 2);
        std::vector<double> want(y.size());
        for_each_pair(h, w, false, [&](int64_t from, int64_t to, int64_t tap) {
          for (int64_t c = 0; c < kChannels; ++c) {
            want[to * kChannels + c] += double{x[from * kChannels + c]} * weights[9 * c + tap];
          }
        });
        for (size_t i = 0; i < y.size(); ++i) {
          double sum = want[i] + bias[i % kChannels];
          if (kind == UnaryKind::Relu && sum < 0) sum = 0;
          check_near(y[i], kind == UnaryKind::Neg ? -sum : sum, 2e-6);
        }
      }
    }
  }
}

TEST(kernels, winograd_convolutions) {
  int turn = 0;
  for (int64_t outputs : {16, 21, 32, 70}) {
    for (UnaryKind activation : kActivations) {
      check_convolution({1, 16 + turn, outputs, 0, false, true}, axis(7, 3, 1, 1, turn % 2),
                        axis(11 + turn % 3, 3, 1, 1, 1), activation);
      ++turn;
    }
  }
}

TEST(kernels, winograd_keeps_an_infinity_within_its_windows) {
  constexpr int64_t kSide = 9, kChannels = 21;
  const FilterShape filters = {1, kChannels, kChannels, 9, false, true};
  const WindowAxis side = axis(kSide, 3, 1, 1, 1);
  std::vector<float> x(kSide * kSide * kChannels, 1), y(x.size()), packed(packed_size(filters));
  std::vector<float> weights(9 * kChannels * kChannels, 1);
  pack_filters(filters, weights.data(), packed.data(), 2);
  Convolution convolution = {1, {WindowAxis{}, side, side}, filters, x.data(), packed.data()};
  std::vector<float> scratch(scratch_size(convolution, 2));
  convolution.y = y.data();
  convolution.scratch = scratch.data();
  CHECK(uses_winograd(convolution));
  x[(4 * kSide + 3) * kChannels] = kInf;
  convolve(convolution, 2);
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    const int64_t row = i / kChannels / kSide, column = i / kChannels % kSide;
    const bool sees_it = std::abs(row - 4) <= 1 && std::abs(column - 3) <= 1;
    CHECK(y[i] == (sees_it ? kInf : side.taps(row).size() * side.taps(column).size() * kChannels));
  }

  weights.back() = 0;
  pack_filters(filters, weights.data(), packed.data(), 2);
  CHECK(!uses_winograd(convolution));
}

TEST(kernels, pools) {
  const WindowAxis h = axis(5, 3, 2, 1, 1), w = axis(31, 2, 1, 2, 1);
  for (int64_t channels : {1, 16, 37, 70}) {
    describe({channels});
    const int64_t size = 2 * h.output * w.output * channels;
    const auto x = random_floats(2 * h.input * w.input * channels);
    std::vector<double> largest(size, -kInf), sums(size), counts(size);
    for_each_pair(h, w, false, [&](int64_t from, int64_t to, int64_t) {
      for (int64_t c = 0, i = to * channels; c < channels; ++c, ++i) {
        largest[i] = std::max<double>(largest[i], x[from * channels + c]);
        sums[i] += x[from * channels + c];
        ++counts[i];
      }
    });
    std::vector<float> y(size);
    const auto check = [&](Pooling pooling, auto want) {
      pool(pooling, 2, {WindowAxis{}, h, w}, channels, x.data(), y.data(), 2);
      for (int64_t i = 0; i < size; ++i) check_near(y[i], want(i), 1e-6);
    };
    check(Pooling::Maximum, [&](int64_t i) { return largest[i]; });
    check(Pooling::Average, [&](int64_t i) { return sums[i] / counts[i]; });
    check(Pooling::AverageWithPadding, [&](int64_t i) { return sums[i] / 6; });
  }
}

TEST(kernels, sums_and_normalization_by_channel) {
  const ChannelKernels& kernels = channel_kernels();
  constexpr int64_t kRows = 41;
  for (int64_t channels : {1, 16, 37}) {
    describe({channels});
    const auto x = random_floats(kRows * channels), affine = random_floats(3 * channels);
    const float *mean = affine.data(), *scale = mean + channels, *shift = scale + channels;
    std::vector<float> y(x.size());
    std::vector<double> sums(channels), squares(channels);
    if (channels == 1) {
      kernels.normalize_run(x.data(), y.data(), kRows, *mean, *scale, *shift);
      kernels.sum_run(x.data(), kRows, nullptr, sums.data());
      kernels.sum_run(x.data(), kRows, mean, squares.data());
    } else {
      kernels.normalize_rows(x.data(), y.data(), kRows, channels, mean, scale, shift);
      kernels.sum_rows(x.data(), kRows, channels, nullptr, sums.data());
      kernels.sum_rows(x.data(), kRows, channels, mean, squares.data());
    }
    for (int64_t c = 0; c < channels; ++c) {
      double sum = 0, square = 0;
      for (int64_t i = c; i < kRows * channels; i += channels) {
        const double deviation = double{x[i]} - mean[c];
        check_near(y[i], deviation * scale[c] + shift[c], 1e-6);
        sum += x[i];
        square += deviation * deviation;
      }
      check_near(sums[c], sum, 1e-5);
      check_near(squares[c], square, 1e-4);
    }
  }
}

TEST(kernels, blends) {
  const int64_t offsets[] = {40, 0, 3, 40};
  const auto x = random_floats(77), weights = random_floats(4);
  for (int64_t taps : {2, 4}) {
    std::vector<float> y(37);
    channel_kernels().blend(x.data(), offsets, weights.data(), taps, y.data(), 37);
    for (int64_t i = 0; i < 37; ++i) {
      double want = 0;
      for (int64_t t = 0; t < taps; ++t) want += double{weights[t]} * x[offsets[t] + i];
      check_near(y[i], want, 1e-6);
    }
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

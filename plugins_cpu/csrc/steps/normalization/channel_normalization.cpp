// BatchNormalization, InstanceNormalization and GroupNormalization, in their input's layout.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/channels.h"
#include "parallel/parallel_for.h"
#include "steps/elementwise/activation.h"
#include "steps/normalization/channel_sums.h"

namespace ortcore::cpu {
namespace {

// Elements to do at a time: few enough to be in the level 1 cache for the activation.
constexpr int64_t kBlock = 4096;

// y = (x - mean) * scale + shift. Folding the mean into the shift would cancel digits.
template <typename T>
struct Affine {
  const T *mean, *scale, *shift;

  Affine from(int64_t index) const { return {mean + index, scale + index, shift + index}; }
};

void normalize(const float* x, float* y, int64_t rows, int64_t channels, Affine<float> by,
               Unary activation) {
  if (channels == 1) {
    channel_kernels().normalize_run(x, y, rows, *by.mean, *by.scale, *by.shift);
  } else {
    channel_kernels().normalize_rows(x, y, rows, channels, by.mean, by.scale, by.shift);
  }
  if (activation.kind != UnaryKind::Identity) {
    elementwise_kernels().unary(activation, y, y, rows * channels);
  }
}

void normalize(const double* x, double* y, int64_t rows, int64_t channels, Affine<double> by,
               Unary activation) {
  if (activation.kind != UnaryKind::Identity) refuse("only float32 takes a fused activation");
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < channels; ++c) *y++ = (*x++ - by.mean[c]) * by.scale[c] + by.shift[c];
  }
}

// `affine` has `period` elements: one for each channel, or for each image and channel.
template <typename T>
void write_output(Call& call, const Slot& input, Affine<T> affine, int64_t period, int64_t channels,
                  Unary activation) {
  Slot& output = call.output_over({&input}, 0, input.type, input.shape, input.layout);
  if (input.size == 0) return;
  const T* x = input.data<T>();
  T* y = output.data<T>();
  const int64_t pixels = input.size / input.shape[0] / channels;
  // A row-major tensor is treated as N x C images of one channel.
  const int64_t width = input.layout == Layout::Plain && pixels > 1 ? 1 : channels;
  const int64_t height = 1 + kBlock / width;
  parallel_for(call.threads(), input.size / width, 2 * height, [&](int64_t row, int64_t end) {
    for (int64_t rows; row < end; row += rows) {
      rows = std::min({end - row, pixels - row % pixels, height});
      normalize(x + row * width, y + row * width, rows, width,
                affine.from(row / pixels * width % period), activation);
    }
  });
}

template <typename T>
const T* per_channel(Call& call, size_t index, int64_t channels) {
  const Slot& parameter = call.input(index);
  if (parameter.shape != Shape{channels}) {
    refuse("input ", index, " has the shape ", parameter.shape, " where [", channels,
           "] was expected");
  }
  return parameter.data<T>();
}

class BatchNormalization final : public Step {
 public:
  explicit BatchNormalization(const Attributes& attributes)
      : epsilon_(attributes.real("epsilon")), activation_(fused_activation(attributes)) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    if (x.rank() == 0) refuse("the input is a scalar, and has no batch");
    const int64_t channels = x.rank() > 1 ? x.shape[1] : 1;
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      const T* gain = per_channel<T>(call, 1, channels);
      const T* shift = per_channel<T>(call, 2, channels);
      const T* mean = per_channel<T>(call, 3, channels);
      const T* variance = per_channel<T>(call, 4, channels);
      T* scale = call.scratch<T>(channels);
      for (int64_t c = 0; c < channels; ++c) scale[c] = gain[c] / std::sqrt(variance[c] + epsilon_);
      if (mean == x.data<T>() || shift == x.data<T>()) {
        // The output may reuse the input's memory, which these pointers then share.
        T* copies = call.scratch<T>(2 * channels);
        std::copy_n(shift, channels, std::copy_n(mean, channels, copies));
        mean = copies, shift = copies + channels;
      }
      write_output<T>(call, x, {mean, scale, shift}, channels, channels, activation_);
    });
  }

 private:
  double epsilon_;
  Unary activation_;
};

// Without `num_groups`, each channel is a group, as in InstanceNormalization.
class GroupNormalization final : public Step {
 public:
  explicit GroupNormalization(const Attributes& attributes)
      : groups_(attributes.integer("num_groups", 0)),
        epsilon_(attributes.real("epsilon")),
        activation_(fused_activation(attributes)) {
    if (attributes.has("num_groups") && groups_ < 1) {
      refuse("num_groups is ", groups_, " where a positive number was expected");
    }
  }

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    require_channels(x);
    const int64_t channels = x.shape[1], count = x.size ? x.shape[0] * channels : 0;
    if (groups_ && channels % groups_)
      refuse(channels, " channels cannot form ", groups_, " groups");
    const int64_t members = groups_ ? channels / groups_ : 1;
    const double population = members * product(x.shape.from(2));
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      const T *gain = per_channel<T>(call, 1, channels), *bias = per_channel<T>(call, 2, channels);
      T *mean = call.scratch<T>(3 * count), *scale = mean + count, *shift = scale + count;
      const auto for_each_group = [&](const T* centres, auto visit) {
        const double* sums = count ? channel_sums<T>(call, x, centres) : nullptr;
        for (int64_t first = 0; first < count; first += members) {
          const double average = std::accumulate(sums + first, sums + first + members, 0.0);
          for (int64_t i = first; i < first + members; ++i) visit(i, average / population);
        }
      };
      for_each_group(nullptr, [&](int64_t i, double average) { mean[i] = T(average); });
      for_each_group(mean, [&](int64_t i, double variance) {
        scale[i] = T(gain[i % channels] / std::sqrt(variance + epsilon_));
        shift[i] = bias[i % channels];
      });
      write_output<T>(call, x, {mean, scale, shift}, count, channels, activation_);
    });
  }

 private:
  int64_t groups_;
  double epsilon_;
  Unary activation_;
};

const Registration kBatchNormalization("BatchNormalization", make<BatchNormalization>);
const Registration kGroupNormalization("GroupNormalization", make<GroupNormalization>);

}  // namespace
}  // namespace ortcore::cpu

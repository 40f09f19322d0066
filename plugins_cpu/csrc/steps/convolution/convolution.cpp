// Conv and ConvTranspose. The inputs are x, the weights, a bias and a fused addend.
#include "math/convolution.h"

#include <algorithm>

#include "engine/helper.h"
#include "engine/strided.h"
#include "parallel/parallel_for.h"
#include "steps/convolution/window.h"
#include "steps/elementwise/activation.h"

namespace ortcore::cpu {
namespace {

FilterShape filter_shape(Dimensions shape, int64_t groups, bool transposed, bool winograd) {
  if (shape.size() < 3) refuse("the weight has the shape ", shape, ", with fewer than three axes");
  if (groups < 1 || shape[0] % groups) refuse(shape[0], " filters cannot form ", groups, " groups");
  element_count(shape);
  checked_multiply(shape[1], groups);
  FilterShape filters = {groups, shape[1], shape[0] / groups, product(shape.subspan(2)),
                         transposed};
  if (transposed) std::swap(filters.inputs, filters.outputs);
  filters.winograd = winograd;
  if (winograd && (groups != 1 || transposed || shape.size() != 4 || shape[2] != 3 ||
                   shape[3] != 3 || std::min(shape[0], shape[1]) < 16)) {
    refuse("filters of the shape ", shape, " do not suit Winograd's method");
  }
  return filters;
}

// For float64, and for more than three spatial axes.
template <typename T>
void convolve_plainly(const Window& window, const FilterShape& filters, const Slot& input,
                      const T* weights, const T* bias, Slot& output, int threads) {
  const T* x = input.data<T>();
  T* y = output.data<T>();
  const int64_t plane = product(input.shape.from(2)), pixels = product(output.shape.from(2));
  const int64_t input_stride = filters.taps * (filters.transposed ? filters.outputs : 1);
  const int64_t output_stride = filters.taps * (filters.transposed ? 1 : filters.inputs);
  parallel_for(threads, output.size, 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t channel = i / pixels % output.shape[1], image = i / pixels / output.shape[1];
      const int64_t group = channel / filters.outputs;
      const T* planes = x + (image * filters.groups + group) * filters.inputs * plane;
      const T* filter = weights + group * filters.inputs * filters.outputs * filters.taps +
                        channel % filters.outputs * output_stride;
      double sum = bias ? bias[channel] : 0;
      if (input.size) {
        for_each_tap(window, filters.transposed, i % pixels, [&](int64_t source, int64_t tap) {
          for (int64_t c = 0; c < filters.inputs; ++c) {
            sum += double{planes[c * plane + source]} * filter[c * input_stride + tap];
          }
        });
      }
      y[i] = T(sum);
    }
  });
}

// Returns input 0 as channels-last. The engine transposes in square tiles, which an image's few
// channels do not fill.
const Slot& interleaved_input(Call& call) {
  const Slot& x = call.input_in_any_layout(0);
  const int64_t channels = x.shape[1], pixels = product(x.shape.from(2));
  if (x.layout != Layout::Plain || channels != 3) return call.input(0, Layout::ChannelsLast);
  Slot& result = call.temporary(x.type, x.shape, Layout::ChannelsLast);
  const float* planes = x.data<float>();
  float* y = result.data<float>();
  parallel_for(call.threads(), x.size / 3, grain_for(3 * sizeof(float)),
               [&](int64_t i, int64_t end) {
                 while (i < end) {
                   const int64_t image = i / pixels, stop = std::min(end, (image + 1) * pixels);
                   const float* first = planes + 2 * image * pixels;
                   for (; i < stop; ++i) {
                     for (int c = 0; c < 3; ++c) y[3 * i + c] = first[c * pixels + i];
                   }
                 }
               });
  return result;
}

class Conv final : public Step {
 public:
  explicit Conv(const Attributes& attributes)
      : settings_(attributes),
        groups_(attributes.integer("group")),
        transposed_(attributes.flag("transposed")),
        winograd_(attributes.integer("winograd", 0) != 0),
        packed_shape_(attributes.integers("packed_shape")),
        activation_(fused_activation(attributes)) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    const Slot& weights = call.input(1);
    const Dimensions weight_shape = is_packed() ? Dimensions(packed_shape_) : weights.shape;
    const FilterShape filters = filter_shape(weight_shape, groups_, transposed_, winograd_);
    const Dimensions kernel = weight_shape.subspan(2);
    const Window window =
        transposed_ ? settings_.transposed(x.shape, kernel) : settings_.sliding(x.shape, kernel);
    if (x.shape[1] != groups_ * filters.inputs) {
      refuse("the input has ", x.shape[1], " channels, but the weight takes ",
             groups_ * filters.inputs);
    }
    const Shape shape = output_shape(x.shape[0], groups_ * filters.outputs, window);
    const Slot* bias = call.optional_input(2);
    if (bias && bias->shape != Shape{shape[1]}) {
      refuse("the bias has the shape ", bias->shape, " where [", shape[1], "] was expected");
    }

    if (x.type == ElementType::Float32 && window.size() <= 3) {
      return run_float32(call, shape,
                         {.batch = shape[0],
                          .axes = volume_of(window),
                          .filters = filters,
                          .weights = packed_weights(call, filters),
                          .bias = bias ? bias->data<float>() : nullptr});
    }
    if (is_packed() || call.has_input(3) || activation_.kind != UnaryKind::Identity) {
      refuse("only a float32 convolution of up to three axes can be packed or fused");
    }
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      convolve_plainly(window, filters, call.input(0), weights.data<T>(),
                       bias ? bias->data<T>() : nullptr, call.output(0, x.type, shape),
                       call.threads());
    });
  }

 private:
  bool is_packed() const { return !packed_shape_.empty(); }

  const float* packed_weights(Call& call, const FilterShape& filters) const {
    const Slot& weights = call.input(1);
    if (is_packed()) {
      if (weights.size != packed_size(filters)) refuse("the packed weight has the wrong size");
      return weights.data<float>();
    }
    float* packed = call.scratch<float>(packed_size(filters));
    pack_filters(filters, weights.data<float>(), packed, call.threads());
    return packed;
  }

  void run_float32(Call& call, const Shape& shape, Convolution convolution) const {
    constexpr Layout kLayout = Layout::ChannelsLast;
    const Slot& x = interleaved_input(call);
    convolution.x = x.data<float>();
    if (call.has_input(3) && (call.input_as_is(3).shape != shape || x.size == 0)) {
      Slot& sums = call.temporary(x.type, shape, kLayout);
      compute(call, convolution, x, sums);
      return add_broadcast(call, sums, call.input_in_any_layout(3));
    }
    convolution.activation = activation_;
    if (call.has_input(3)) {
      const Slot& addend = call.input(3, kLayout);
      convolution.addend = addend.data<float>();
      if (&addend != &x && &addend != &call.input(1) && convolution.filters.adds_in_place()) {
        return compute(call, convolution, x,
                       call.output_over({&addend}, 0, x.type, shape, kLayout));
      }
    }
    compute(call, convolution, x, call.output(0, x.type, shape, kLayout));
  }

  void compute(Call& call, Convolution& convolution, const Slot& x, Slot& y) const {
    if (y.size == 0) return;
    convolution.y = y.data<float>();
    if (x.size) {
      if (winograd_)
        convolution.scratch = call.scratch<float>(scratch_size(convolution, call.threads()));
      return convolve(convolution, call.threads());
    }
    for (int64_t i = 0; i < y.size; ++i) {
      convolution.y[i] = convolution.bias ? convolution.bias[i % y.shape[1]] : 0;
    }
    elementwise_kernels().unary(convolution.activation, convolution.y, convolution.y, y.size);
  }

  // Shapes are only hints when an Add is fused, so it may turn out to broadcast after all.
  void add_broadcast(Call& call, const Slot& sums, const Slot& addend) const {
    addend.require(sums.type);
    const Shape shape = broadcast_shapes(sums.shape, addend.shape);
    const auto expand = [&](const Slot& from, Slot& to) {
      Shape strides = broadcast_strides(from.shape, shape.size());
      const Shape actual = from.strides();
      for (size_t n = 0, skipped = shape.size() - from.rank(); n < from.rank(); ++n) {
        if (strides[skipped + n]) strides[skipped + n] = actual[n];
      }
      gather_strided(to.bytes, from.bytes, sizeof(float), shape, strides, call.threads());
      return to.data<float>();
    };
    Slot& output = call.output(0, sums.type, shape);
    float* y = expand(sums, output);
    const float* other = expand(addend, call.temporary(sums.type, shape));
    elementwise_kernels().vector_vector(BinaryKind::Add, y, other, y, output.size);
    elementwise_kernels().unary(activation_, y, y, output.size);
  }

  WindowSettings settings_;
  int64_t groups_;
  bool transposed_;
  bool winograd_;
  std::vector<int64_t> packed_shape_;  // The weight's, if it comes packed.
  Unary activation_;
};

// Returns the size in bytes of packed filters. Given the weights and a target, it also packs them.
int64_t pack(Helper::Arrays arrays, const Attributes& settings) {
  const Dimensions shape = settings.integers("packed_shape");
  const FilterShape filters = filter_shape(shape, settings.integer("group"),
                                           settings.flag("transposed"), settings.flag("winograd"));
  checked_multiply(element_count(shape), 64 * sizeof(float));  // More than any padding adds.
  const size_t nbytes = packed_size(filters) * sizeof(float);
  if (arrays.empty()) return nbytes;
  if (arrays.size() != 2 || arrays[0].size() != element_count(shape) * sizeof(float) ||
      arrays[1].size() != nbytes) {
    refuse("the arrays do not suit filters of the shape ", shape);
  }
  pack_filters(filters, reinterpret_cast<const float*>(arrays[0].data()),
               reinterpret_cast<float*>(arrays[1].data()), settings.integer("threads", 1));
  return nbytes;
}

const Registration kConv("Conv", make<Conv>);
const Helper kPack("pack_filters", pack);

}  // namespace
}  // namespace ortcore::cpu

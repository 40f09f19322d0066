// ConvInteger and QLinearConv of any rank, channels-last: as im2col and a matmul, or depthwise.
#include <algorithm>
#include <cstring>

#include "parallel/parallel_for.h"
#include "steps/quantization/integer_operands.h"
#include "steps/quantization/tap_finder.h"

namespace ortcore::cpu {
namespace {

enum Input { kX, kXScale, kXZero, kW, kWScale, kWZero, kYScale, kYZero, kBias };

// The patches that are gathered at a time, so that they stay in the caches.
constexpr int64_t kPatchBytes = 1 << 19;
// The pixels whose taps are found at a time.
constexpr int64_t kBlock = 32;

// Runs are short, so a call of memcpy would cost more than the copying.
void copy_run(uint8_t* to, const uint8_t* from, int64_t count) {
  const auto in_pieces = [&]<int64_t Size>() {
    for (int64_t i = 0; i + Size < count; i += Size) std::memcpy(to + i, from + i, Size);
    std::memcpy(to + count - Size, from + count - Size, Size);
  };
  if (count >= 16) return in_pieces.operator()<16>();
  if (count >= 4) return in_pieces.operator()<4>();
  if (count > 0) to[0] = from[0], to[count / 2] = from[count / 2], to[count - 1] = from[count - 1];
}

// With the attribute `packed_shape`, the weights come packed, as `pack` would leave them.
class IntegerConv : public Step {
 public:
  explicit IntegerConv(const Attributes& attributes)
      : settings_(attributes),
        groups_(attributes.integer("group")),
        to_(ElementType(attributes.integer("to"))),
        weight_type_(ElementType(attributes.integer("weight_type"))),
        packed_shape_(attributes.integers("packed_shape")) {}

  void run(Call& call) const override {
    const Shape shape = packed_shape_.empty() ? call.input(kW).shape : Shape(packed_shape_);
    const IntegerGeometry geometry = geometry_of(call.input_in_any_layout(kX).shape, shape);
    const Slot& x = call.input(kX, Layout::ChannelsLast);
    const auto each = [&](Input index, int64_t count, const char* name) {
      return one_or_each(call.optional_input(index), count, name);
    };
    IntegerGemm all;
    all.y_stride = geometry.filters;
    all.a_scale = per_line<float>(each(kXScale, 1, "x_scale"));
    all.a_zero = zero_points(call, each(kXZero, 1, "x_zero_point"), ElementType::UInt8, x.type);
    all.b_scale = per_line<float>(each(kWScale, geometry.filters, "w_scale"));
    all.b_zero = zero_points(call, each(kWZero, geometry.filters, "w_zero_point"),
                             ElementType::Int8, weight_type_);
    all.integer_bias = per_line<int32_t>(each(kBias, geometry.filters, "the bias"));
    set_result(all, to_, call.optional_input(kYScale), call.optional_input(kYZero));
    Slot& y = call.output(0, to_, output_shape(x.shape[0], geometry.filters, geometry.window),
                          Layout::ChannelsLast);
    if (y.size == 0) return;
    all.rows = y.size / geometry.filters;
    all.y = y.bytes;
    if (packed_shape_.empty() && shape[1] == 1 && geometry.filters == groups_) {
      return run_depthwise(call, x, geometry, all);
    }
    run_patches(call, x, geometry, all);
  }

 private:
  IntegerGeometry geometry_of(const Shape& x, const Shape& weights) const {
    if (weights.size() < 3) refuse("the weights have the shape ", weights, ", with no kernel");
    IntegerGeometry geometry = {settings_.sliding(x, weights.from(2)), x[1], weights[0], groups_};
    if (groups_ < 1 || weights[0] % groups_ || checked_multiply(weights[1], groups_) != x[1]) {
      refuse("weights of shape ", weights, " in ", groups_, " groups do not fit ", x[1],
             " channels");
    }
    for (const WindowAxis& axis : geometry.window) {
      geometry.taps = checked_multiply(geometry.taps, axis.kernel);
      geometry.inputs *= axis.input;
      geometry.outputs = checked_multiply(geometry.outputs, axis.output);
    }
    return geometry;
  }

  // Each group is one matrix, whose depth runs over the taps, and within each over the channels.
  const uint8_t* pack(Call& call, int64_t depth, int64_t columns) const {
    const int64_t nbytes = checked_packed_bytes(depth, columns, groups_);
    if (!packed_shape_.empty()) {
      const Slot& packed = call.input(kW);
      if (int64_t(packed.nbytes()) != nbytes) refuse("the packed weights do not fit their shape");
      return bytes_of(packed);
    }
    const Slot& weights = call.input(kW, Layout::ChannelsLast);
    weights.require(weight_type_);
    uint8_t* packed = call.scratch<uint8_t>(nbytes);
    for (int64_t group = 0; group < groups_; ++group) {
      pack_integers(bytes_of(weights) + group * columns * depth, 1, depth,
                    flip_to(ElementType::Int8, weight_type_), depth, columns,
                    packed + nbytes / groups_ * group, call.threads());
    }
    return packed;
  }

  static const uint8_t** tap_lists(Call& call, int64_t taps) {
    return call.scratch<const uint8_t*>(
        checked_multiply(taps, kBlock * thread_count(call.threads())));
  }

  static void gather(const uint8_t* const* pixels, int64_t taps, int64_t first, int64_t width,
                     uint8_t flip, uint8_t* patch) {
    for (int64_t tap = 0; tap < taps; ++tap)
      copy_run(patch + tap * width, pixels[tap] + first, width);
    if (flip) std::for_each(patch, patch + taps * width, [](uint8_t& byte) { byte ^= 128; });
  }

  void run_patches(Call& call, const Slot& x, const IntegerGeometry& geometry,
                   IntegerGemm all) const {
    const int64_t width = geometry.channels / groups_;
    const int64_t depth = all.depth = checked_multiply(geometry.taps, width);
    all.columns = geometry.filters / groups_;
    const uint8_t* packed = pack(call, depth, all.columns);
    const int64_t stride = all.a_stride = (depth + 3) / 4 * 4;
    const uint8_t flip = flip_to(ElementType::UInt8, x.type);
    const bool is_pointwise = std::ranges::all_of(geometry.window, [](const WindowAxis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.input == axis.output;
    });
    if (is_pointwise && groups_ == 1 && stride == depth && !flip && !all.b_zero.data) {
      all.a = bytes_of(x);
      all.b = packed;
      return multiply_integers({&all, 1}, call.threads());
    }

    const int64_t most = std::min(all.rows, std::max<int64_t>(kPatchBytes / (stride + 4), 128));
    uint8_t* patches = call.scratch<uint8_t>(checked_multiply(most, stride));
    int32_t* sums = all.b_zero.data ? call.scratch<int32_t>(most) : nullptr;
    const TapFinder finder(call, x, geometry, all.a_zero.at(0, 0) ^ flip);
    const int64_t taps = geometry.taps;
    const uint8_t** lists = tap_lists(call, taps);
    for (int64_t top = 0; top < all.rows; top += most) {
      call.poll();
      for (int64_t group = 0; group < groups_; ++group) {
        IntegerGemm part = columns_from(all, group * all.columns);
        part.rows = std::min(most, all.rows - top);
        parallel_for(call.threads(), part.rows, kBlock, [&](int64_t begin, int64_t end, int slot) {
          const uint8_t** list = lists + slot * kBlock * taps;
          for (int64_t row = begin; row < end; ++row) {
            const int64_t within = (row - begin) % kBlock;
            if (within == 0) finder.find(top + row, std::min(kBlock, end - row), list);
            uint8_t* patch = patches + row * stride;
            gather(list + within * taps, taps, group * width, width, flip, patch);
            if (sums) sums[row] = integer_gemm_kernels().copy_row(patch, 0, nullptr, depth);
          }
        });
        part.a = patches;
        part.row_sums = sums;
        part.b = packed + group * packed_integer_bytes(depth, all.columns);
        part.y = static_cast<std::byte*>(all.y) +
                 (top * all.y_stride + group * all.columns) * (slot_bits(to_) / 8);
        multiply_integers({&part, 1}, call.threads());
      }
    }
  }

  void run_depthwise(Call& call, const Slot& x, const IntegerGeometry& geometry,
                     IntegerGemm all) const {
    const Slot& given = call.input(kW);
    given.require(weight_type_);
    const int64_t channels = geometry.channels, taps = geometry.taps;
    const uint8_t weight_flip = flip_to(ElementType::Int8, weight_type_);
    const int64_t padded = (channels + kStripWidth - 1) / kStripWidth * kStripWidth;
    uint32_t* weights = call.scratch<uint32_t>(checked_multiply(padded, taps));
    int32_t* weight_sums = call.scratch<int32_t>(padded);
    std::fill_n(weight_sums, padded, 0);
    for (int64_t c = 0; c < channels; ++c) {
      uint32_t* own = weights + c / kStripWidth * kStripWidth * taps + c % kStripWidth;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int weight =
            int8_t(bytes_of(given)[c * taps + tap] ^ weight_flip) - all.b_zero.at(c, 0);
        own[tap * kStripWidth] = uint16_t(weight);
        weight_sums[c] = uint32_t(weight_sums[c]) + weight;
      }
    }
    all.b_zero = {};

    const uint8_t flip = flip_to(ElementType::UInt8, x.type);
    const TapFinder finder(call, x, geometry, all.a_zero.at(0, 0) ^ flip);
    const uint8_t** lists = tap_lists(call, taps);
    const IntegerGemmKernels& kernels = integer_gemm_kernels();
    parallel_for(call.threads(), all.rows, kBlock, [&](int64_t begin, int64_t end, int slot) {
      const uint8_t** list = lists + slot * kBlock * taps;
      alignas(64) int32_t sums[kBlock * kStripWidth];
      for (int64_t top = begin; top < end; top += kBlock) {
        const int64_t rows = std::min(kBlock, end - top);
        finder.find(top, rows, list);
        for (int64_t left = 0; left < channels; left += kStripWidth) {
          const int64_t columns = std::min(kStripWidth, channels - left);
          for (int64_t r = 0; r < rows; ++r) {
            kernels.sum_taps(list + r * taps, weights + left * taps, taps, left, columns, flip,
                             sums + r * kStripWidth);
          }
          kernels.finish(all, {top, rows, left, columns, sums, weight_sums + left});
        }
      }
    });
  }

  WindowSettings settings_;
  int64_t groups_;
  ElementType to_, weight_type_;
  std::vector<int64_t> packed_shape_;
};

const Registration kIntegerConv("IntegerConv", make<IntegerConv>);

}  // namespace
}  // namespace ortcore::cpu

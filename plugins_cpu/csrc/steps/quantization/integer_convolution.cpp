// ConvInteger and QLinearConv of any rank, channels-last: as a matmul that reads its patches in
// place, or depthwise.
#include <algorithm>

#include "parallel/parallel_for.h"
#include "steps/quantization/integer_operands.h"
#include "steps/quantization/integer_patches.h"

namespace ortcore::cpu {
namespace {

enum Input { kX, kXScale, kXZero, kW, kWScale, kWZero, kYScale, kYZero, kBias };
// These inputs may follow, for a QLinearAdd that has been fused.
enum Addend { kAddend = kBias + 1, kAddendScale, kAddendZero, kSumScale, kSumZero };

// The depth of a group's matmul is made of runs: bytes that are consecutive in the input. Each is
// padded to whole quads with weights of zero. A run is one tap's channels, or, with one group and
// no dilation, those of all the taps along the last axis.
struct Runs {
  int64_t taps_each, count, length;

  int64_t padded_length() const { return (length + 3) / 4 * 4; }
  int64_t padded_depth() const { return checked_multiply(count, padded_length()); }
};

// With the attribute `packed_shape`, the weights come packed, as `pack` would leave them.
class IntegerConv : public Step {
 public:
  explicit IntegerConv(const Attributes& attributes)
      : settings_(attributes),
        groups_(attributes.integer("group")),
        joins_taps_(attributes.flag("joins_taps")),
        to_(ElementType(attributes.integer("to"))),
        weight_type_(ElementType(attributes.integer("weight_type"))),
        packed_shape_(attributes.integers("packed_shape")) {}

  void run(Call& call) const override {
    const Shape shape = packed_shape_.empty() ? call.input(kW).shape : Shape(packed_shape_);
    const Window window = window_of(call.input_in_any_layout(kX).shape, shape);
    const int64_t filters = shape[0];
    const Slot& x = call.input(kX, Layout::ChannelsLast);
    const auto each = [&](Input index, int64_t count, const char* name) {
      return one_or_each(call.optional_input(index), count, name);
    };
    IntegerGemm all;
    all.y_stride = filters;
    all.a_scale = per_line<float>(each(kXScale, 1, "x_scale"));
    all.a_zero = zero_points(call, each(kXZero, 1, "x_zero_point"), ElementType::UInt8, x.type);
    all.b_scale = per_line<float>(each(kWScale, filters, "w_scale"));
    all.b_zero =
        zero_points(call, each(kWZero, filters, "w_zero_point"), ElementType::Int8, weight_type_);
    set_bias(all, each(kBias, filters, "the bias"));
    set_result(all, to_, call.optional_input(kYScale), call.optional_input(kYZero));
    Slot& y = call.output(0, to_, output_shape(x.shape[0], filters, window), Layout::ChannelsLast);
    if (y.size == 0) return;
    all.rows = y.size / filters;
    all.y = y.bytes;
    if (call.has_input(kAddend)) all.addend = addend_of(call, y);
    const bool is_depthwise = shape[1] == 1 && filters == groups_;
    const int64_t taps = element_count(shape.from(2));
    const int64_t taps_each = is_depthwise ? taps : joins_taps_ ? shape.back() : 1;
    const Runs runs = {taps_each, taps / taps_each, taps_each * shape[1]};
    const bool overreads = is_depthwise ? filters % kStripWidth : runs.length % 4;
    const IntegerPatches patches = find_patches(call, x, window, all.a_zero.at(0, 0), overreads);
    all.a = patches.bytes;
    all.row_offsets = patches.pixel_offsets;
    if (is_depthwise) {
      all.columns = filters;
      all.depth = taps;
      all.quad_offsets = patches.tap_offsets;
      all.b = pack(call, runs, filters, 1);
      return multiply_depthwise(all, call.threads());
    }
    all.columns = filters / groups_;
    run_groups(call, patches, runs, all);
  }

 private:
  Window window_of(const Shape& x, const Shape& weights) const {
    if (weights.size() < 3) refuse("the weights have the shape ", weights, ", with no kernel");
    const Window window = settings_.sliding(x, weights.from(2));
    if (groups_ < 1 || weights[0] % groups_ || checked_multiply(weights[1], groups_) != x[1]) {
      refuse("weights of shape ", weights, " in ", groups_, " groups do not fit ", x[1],
             " channels");
    }
    if (joins_taps_ && (groups_ != 1 || window.back().dilation != 1)) {
      refuse("taps cannot be joined with groups or dilation");
    }
    return window;
  }

  static QuantizedAddend addend_of(Call& call, const Slot& y) {
    const Slot& addend = call.input(kAddend, Layout::ChannelsLast);
    addend.require(y.type);
    if (!(addend.shape == y.shape))
      refuse("the addend has the shape ", addend.shape, ", not ", y.shape);
    const auto zero = [&](Addend index) {
      return zero_points(call, call.optional_input(index), y.type, y.type).at(0, 0);
    };
    return {bytes_of(addend), call.input(kAddendScale).scalar<float>(),
            call.input(kSumScale).scalar<float>(), zero(kAddendZero), zero(kSumZero)};
  }

  // Each group is one matrix, whose depth runs over the taps, and within each over the channels.
  // Depthwise filters are all the columns of one matrix.
  const uint8_t* pack(Call& call, const Runs& runs, int64_t columns, int64_t groups) const {
    const int64_t depth = runs.padded_depth();
    const int64_t nbytes = checked_packed_bytes(depth, columns, groups);
    if (!packed_shape_.empty()) {
      const Slot& packed = call.input(kW);
      if (int64_t(packed.nbytes()) != nbytes) refuse("the packed weights do not fit their shape");
      return bytes_of(packed);
    }
    const Slot& weights = call.input(kW, Layout::ChannelsLast);
    weights.require(weight_type_);
    const uint8_t flip = flip_to(ElementType::Int8, weight_type_);
    uint8_t* padded = call.scratch<uint8_t>(checked_multiply(depth, columns * groups));
    std::fill_n(padded, depth * columns * groups, flip);
    for (int64_t run = 0; run < runs.count * columns * groups; ++run) {
      std::copy_n(bytes_of(weights) + run * runs.length, runs.length,
                  padded + run * runs.padded_length());
    }
    uint8_t* packed = call.scratch<uint8_t>(nbytes);
    for (int64_t group = 0; group < groups; ++group) {
      pack_integers(padded + group * columns * depth, 1, depth, flip, depth, columns,
                    packed + nbytes / groups * group, call.threads());
    }
    return packed;
  }

  void run_groups(Call& call, const IntegerPatches& patches, const Runs& runs,
                  IntegerGemm all) const {
    const uint8_t* packed = pack(call, runs, all.columns, groups_);
    all.depth = runs.padded_depth();
    int64_t* next = call.scratch<int64_t>(all.depth / 4);
    all.quad_offsets = next;
    for (int64_t run = 0; run < runs.count; ++run) {
      const int64_t start = patches.tap_offsets[run * runs.taps_each];
      for (int64_t k = 0; k < runs.length; k += 4) *next++ = start + k;
    }
    int32_t* row_sums = all.b_zero.data ? call.scratch<int32_t>(all.rows) : nullptr;
    for (int64_t group = 0; group < groups_; ++group) {
      call.poll();
      IntegerGemm part = columns_from(all, group * all.columns);
      part.a += group * runs.length;
      part.b = packed + group * packed_integer_bytes(all.depth, all.columns);
      part.y = static_cast<std::byte*>(all.y) + group * all.columns * (slot_bits(to_) / 8);
      if (all.addend.data) part.addend.data += group * all.columns;
      part.row_sums = row_sums;
      if (row_sums) sum_rows(call, part, patches, runs, row_sums);
      multiply_integers({&part, 1}, call.threads());
    }
  }

  // The bytes that pad a run count as the input's zero point, so that they add nothing.
  static void sum_rows(Call& call, const IntegerGemm& p, const IntegerPatches& patches,
                       const Runs& runs, int32_t* sums) {
    const uint32_t padding = uint32_t(p.depth - runs.count * runs.length) * p.a_zero.at(0, 0);
    const auto sum_run = integer_gemm_kernels().copy_row;
    parallel_for(call.threads(), p.rows, 64, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        uint32_t sum = padding;
        for (int64_t run = 0; run < runs.count; ++run) {
          const int64_t start = p.row_offsets[row] + patches.tap_offsets[run * runs.taps_each];
          sum += sum_run(p.a + start, 0, nullptr, runs.length);
        }
        sums[row] = sum;
      }
    });
  }

  WindowSettings settings_;
  int64_t groups_;
  bool joins_taps_;
  ElementType to_, weight_type_;
  std::vector<int64_t> packed_shape_;
};

const Registration kIntegerConv("IntegerConv", make<IntegerConv>);

}  // namespace
}  // namespace ortcore::cpu

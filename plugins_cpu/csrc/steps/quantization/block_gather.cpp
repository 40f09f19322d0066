// GatherBlockQuantized, which dequantises only what it gathers.
#include <algorithm>

#include "engine/elementwise.h"
#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// Converts `count` values of `kBits` bits, from value number `first` of `bytes`.
template <int kBits>
void dequantize(const float* levels, const std::byte* bytes, uint64_t first, int64_t count,
                float zero, float scale, float* y) {
  constexpr int kPerByte = 8 / kBits;
  const auto convert = [=](std::byte byte, int position) {
    return (levels[std::to_integer<int>(byte) >> position * kBits & ((1 << kBits) - 1)] - zero) *
           scale;
  };
  int64_t i = 0;
  for (; first % kPerByte == 0 && i + kPerByte <= count; i += kPerByte) {
    const std::byte byte = bytes[(first + i) / kPerByte];
    for (int position = 0; position < kPerByte; ++position)
      y[i + position] = convert(byte, position);
  }
  for (; i < count; ++i) y[i] = convert(bytes[(first + i) / kPerByte], (first + i) % kPerByte);
}

// The positions of an element in the data, and of its block in the scales and the zero points.
struct Offsets {
  int64_t data = 0, scale = 0, zero = 0;
};

// Inputs: the data, the indices, the scales and optional zero points. `levels` gives the number
// that each pattern of `bits` bits stands for, in the data and the zero points alike. A uint8
// tensor packs 8 / `bits` of them in each element of its last axis.
class BlockGather final : public Step {
 public:
  explicit BlockGather(const Attributes& attributes)
      : gather_axis_(attributes.integer("gather_axis", 0)),
        quantize_axis_(attributes.integer("quantize_axis", 1)),
        block_size_(attributes.integer("block_size", 128)),
        bits_(attributes.integer("bits")),
        default_zero_(static_cast<float>(attributes.real("default_zero"))),
        is_float_(attributes.flag("is_float")) {
    const std::vector<double>& levels = attributes.reals("levels");
    if ((bits_ != 2 && bits_ != 4 && bits_ != 8) || levels.size() != size_t{1} << bits_ ||
        block_size_ < !is_float_) {
      refuse("it cannot take ", bits_, " bits in blocks of ", block_size_);
    }
    std::ranges::copy(levels, levels_);
    dequantize_ = bits_ == 2 ? dequantize<2> : bits_ == 4 ? dequantize<4> : dequantize<8>;
  }

  void run(Call& call) const override {
    const Slot &data = call.input(0), &indices = call.input(1), &scales = call.input(2);
    const Slot* zeros = call.optional_input(3);
    const size_t gathered = checked_axis(gather_axis_, data.rank());
    const size_t blocked = checked_axis(quantize_axis_, data.rank()), last = data.rank() - 1;
    const int64_t per_element = slot_bits(data.type) / bits_;
    if (per_element < 1) refuse(data.type, " cannot hold values of ", bits_, " bits");
    Shape shape = data.shape;
    shape.back() = checked_multiply(shape.back(), per_element);
    const int64_t block_size = block_size_ ? block_size_ : std::max<int64_t>(shape[blocked], 1);
    Shape blocks = shape;
    blocks[blocked] = divide_up(shape[blocked], block_size);
    check_scales(scales, blocks);
    blocks.back() = divide_up(blocks.back(), per_element);
    if (zeros) zeros->require(data.type);
    if (zeros && !(zeros->shape == blocks)) {
      refuse("the zero points must have the shape ", blocks, ", not ", zeros->shape);
    }
    blocks.back() *= per_element;

    Shape result(shape.first(gathered));
    result.append(indices.shape);
    result.append(shape.from(gathered + 1));
    Slot& output = call.output(0, ElementType::Float32, result);
    if (output.size == 0) return;
    float* const y = output.data<float>();
    const float* const scale = scales.data<float>();
    const Shape positions = indices.integers(), data_strides = strides_of(shape);
    const Shape scale_strides = broadcast_strides(scales.shape, scales.rank());
    const Shape zero_strides = strides_of(blocks);

    // The result is written in runs: whole rows, unless their elements are what is gathered.
    const size_t outer_axes = gathered == last ? last + 1 : last;
    const int64_t length = gathered == last ? 1 : shape[last];
    const int64_t stretch = blocked == last ? block_size : 1;  // The elements that share a scale.
    // Finds the start of a run. Returns false if its index is out of range.
    const auto locate = [&](int64_t run, Offsets& at) {
      for (size_t axis = outer_axes; axis-- > 0;) {
        const int64_t count = axis == gathered ? indices.size : shape[axis];
        int64_t index = run % count;
        run /= count;
        if (axis == gathered) index = positions[index] + (positions[index] < 0 ? shape[axis] : 0);
        if (index < 0 || index >= shape[axis]) return false;
        const int64_t block = axis == blocked ? index / block_size : index;
        at.data += index * data_strides[axis];
        at.scale += block * scale_strides[axis];
        at.zero += block * zero_strides[axis];
      }
      return true;
    };
    const auto gather = [&](int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        float* to = y + run * length;
        Offsets at;
        if (!locate(run, at)) {
          std::fill_n(to, length, 0);  // As the operator's specification says, unlike Gather's.
          continue;
        }
        for (int64_t i = 0; i < length; at.scale += scale_strides[last], ++at.zero) {
          float zero = default_zero_;
          if (zeros) dequantize_(levels_, zeros->bytes, at.zero, 1, 0, 1, &zero);
          const int64_t count = std::min(stretch, length - i);
          dequantize_(levels_, data.bytes, at.data + i, count, zero, scale[at.scale], to + i);
          i += count;
        }
      }
    };
    parallel_for(call.threads(), output.size / length, kCostlyGrain / length + 1, gather);
  }

 private:
  // The scales of floating-point data may be broadcast.
  void check_scales(const Slot& scales, const Shape& blocks) const {
    const auto fits = [&](int64_t a, int64_t b) { return a == b || (is_float_ && a == 1); };
    if (!std::ranges::equal(scales.shape, blocks, fits)) {
      refuse("the scales must have the shape ", blocks, ", not ", scales.shape);
    }
  }

  int64_t gather_axis_, quantize_axis_, block_size_, bits_;
  float default_zero_;
  bool is_float_;
  float levels_[256];
  decltype(&dequantize<8>) dequantize_;
};

const Registration kBlockGather("GatherBlockQuantized", make<BlockGather>);

}  // namespace
}  // namespace ortcore::cpu

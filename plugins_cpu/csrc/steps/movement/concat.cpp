// Concat and Split, in whatever layout their first input has.
#include <algorithm>
#include <cstring>

#include "engine/step.h"
#include "engine/strided.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// In memory, a tensor is rows that each hold all of `axis`; a part is some columns of those rows.
struct Columns {
  Columns(const Slot& whole, size_t axis)
      : per_index(whole.strides()[axis]),
        count(per_index * whole.shape[axis]),
        rows(count ? whole.size / count : 0) {}

  int64_t per_index, count, rows;
};

void copy_rows(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
               size_t width, int64_t rows, int64_t columns, int threads) {
  if (rows == 1) return copy_bytes(to, from, columns * width, threads);
  copy_strided(to, Shape{to_stride, 1}, from, Shape{from_stride, 1}, width, Shape{rows, columns},
               threads);
}

// Fills each row from all the parts before the next. Where parts are narrow, as the channels of
// channels-last tensors are, a pass for each would fetch the output's cache lines again and again.
void interleave(Call& call, Slot& y, size_t axis, const Columns& whole) {
  struct Part {
    const std::byte* bytes;
    size_t row_nbytes;
  };
  SmallVector<Part> parts;
  for (size_t index = 0; index < call.input_count(); ++index) {
    const Slot& part = call.input(index, y.layout);
    parts.push_back({part.bytes, whole.per_index * part.shape[axis] * y.width()});
  }
  const int64_t row_nbytes = whole.count * y.width();
  parallel_for(call.threads(), whole.rows, grain_for(row_nbytes), [&](int64_t row, int64_t end) {
    for (std::byte* to = y.bytes + row * row_nbytes; row < end; ++row) {
      for (const auto [bytes, nbytes] : parts) {
        std::memcpy(to, bytes + row * nbytes, nbytes);
        to += nbytes;
      }
    }
  });
}

class Concat final : public Step {
 public:
  explicit Concat(const Attributes& attributes) : axis_(attributes.integer("axis")) {}

  void run(Call& call) const override {
    const size_t axis = checked_axis(axis_, call.input_in_any_layout(0).rank());
    const Slot& first = first_with_length(call, axis);
    Shape shape = first.shape;
    shape[axis] = 0;
    for (size_t index = 0; index < call.input_count(); ++index) {
      const Slot& part = call.input_in_any_layout(index);
      part.require(first.type);
      bool fits = part.rank() == first.rank();
      for (size_t other = 0; fits && part.shape[axis] && other < part.rank(); ++other) {
        fits = other == axis || part.shape[other] == shape[other];
      }
      if (!fits) {
        refuse("the shapes ", first.shape, " and ", part.shape, " differ beyond axis ", axis);
      }
      shape[axis] = checked_add(shape[axis], part.shape[axis]);
    }
    Slot& y = call.output(0, first.type, shape, first.layout);
    if (y.size == 0) return;
    const Columns whole(y, axis);
    if (y.layout == Layout::ChannelsLast && axis == 1) return interleave(call, y, axis, whole);
    const size_t width = y.width();
    std::byte* to = y.bytes;
    for (size_t index = 0; index < call.input_count(); ++index) {
      const Slot& part = call.input(index, y.layout);
      const int64_t columns = whole.per_index * part.shape[axis];
      copy_rows(to, whole.count, part.bytes, columns, width, whole.rows, columns, call.threads());
      to += columns * width;
    }
  }

 private:
  // An input with no length along the axis is a placeholder, whose other sizes do not count.
  static const Slot& first_with_length(Call& call, size_t axis) {
    for (size_t index = 0; index < call.input_count(); ++index) {
      const Slot& part = call.input_in_any_layout(index);
      if (axis < part.rank() && part.shape[axis]) return part;
    }
    return call.input_in_any_layout(0);
  }

  int64_t axis_;
};

class Split final : public Step {
 public:
  explicit Split(const Attributes& attributes)
      : axis_(attributes.integer("axis", 0)), count_(attributes.integer("num_outputs", 0)) {}

  void run(Call& call) const override {
    const Slot& x = call.input_in_any_layout(0);
    const size_t axis = checked_axis(axis_, x.rank());
    const Shape sizes = sizes_of_parts(call, x.shape[axis]);
    const Columns whole(x, axis);
    Shape shape = x.shape;
    int64_t offset = 0;
    for (size_t index = 0; index < call.output_count(); ++index) {
      shape[axis] = sizes[index];
      const int64_t columns = whole.per_index * sizes[index];
      if (whole.rows == 1 && x.layout == Layout::Plain) {
        call.view(index, x, shape, offset);
      } else if (Slot& y = call.output(index, x.type, shape, x.layout); y.size) {
        copy_rows(y.bytes, columns, x.bytes + offset * x.width(), whole.count, x.width(),
                  whole.rows, columns, call.threads());
      }
      offset += columns;
    }
  }

 private:
  // Only for the outputs that are present, since trailing ones may be omitted.
  Shape sizes_of_parts(Call& call, int64_t total) const {
    const int64_t outputs = call.output_count();
    Shape sizes;
    if (call.has_input(1) && call.input(1).size) {
      sizes = call.input(1).integers();
      int64_t left = total;
      for (int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
      if (left != 0 || int64_t(sizes.size()) < outputs) {
        refuse("the sizes ", sizes, " do not split an axis of ", total, " into ", outputs,
               " parts");
      }
      return sizes;
    }
    const int64_t count = count_ ? count_ : outputs;
    if (count < outputs || count < 1)
      refuse("num_outputs is ", count, " for ", outputs, " outputs");
    const int64_t each = total ? (total - 1) / count + 1 : 0;
    for (int64_t left = total; int64_t(sizes.size()) < outputs; left -= sizes.back()) {
      sizes.push_back(std::min(each, left));
    }
    return sizes;
  }

  int64_t axis_, count_;
};

const Registration kConcat("Concat", make<Concat>);
const Registration kSplit("Split", make<Split>);

}  // namespace
}  // namespace ortcore::cpu

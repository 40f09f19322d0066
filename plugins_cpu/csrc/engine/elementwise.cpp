#include "engine/elementwise.h"

#include <algorithm>

#include "engine/walk.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Such an operand's elements are in the same order in every layout.
bool is_vector(const Slot& slot) {
  return std::ranges::count(slot.shape, 1) + size_t{1} >= slot.rank();
}

// The result stays channels-last if an operand is, and the others can be read in that order.
Layout choose_layout(std::span<const Slot* const> operands, size_t rank) {
  Layout layout = Layout::Plain;
  for (const Slot* operand : operands) {
    if (operand->layout == Layout::ChannelsLast && rank > 2) layout = Layout::ChannelsLast;
  }
  if (layout == Layout::Plain) return layout;
  for (const Slot* operand : operands) {
    if (operand->rank() != rank && !is_vector(*operand)) return Layout::Plain;
  }
  return layout;
}

// The sizes of `rank` axes, in the order in which `layout` stores them.
Shape in_memory_order(const Shape& shape, size_t rank, Layout layout) {
  Shape result(rank - shape.size(), 1);
  result.append(shape);
  if (layout == Layout::ChannelsLast) std::rotate(&result[1], &result[2], result.end());
  return result;
}

}  // namespace

void run_elementwise(Call& call, size_t count, const Elementwise& operation) {
  const Slot* operands[3] = {&call.input_as_is(0)};
  for (size_t n = 1; n < count; ++n) operands[n] = &call.input_as_is(n);
  Shape shape = operands[0]->shape;
  for (size_t n = 1; n < count; ++n) {
    if (operands[n]->rank() && operands[n]->shape != shape) {
      shape = broadcast_shapes(shape, operands[n]->shape);
    }
  }
  const size_t rank = shape.size();
  const Layout layout = choose_layout({operands, count}, rank);
  for (size_t n = 0; n < count; ++n) {
    operands[n] = &call.input(n, operands[n]->rank() == rank ? layout : Layout::Plain);
  }
  Slot& y = call.output_over({operands[0], operands[count / 2], operands[count - 1]}, 0,
                             operation.result, shape, layout);

  Row first{operation.settings, {}, {}, y.bytes, y.size};
  size_t widths[3] = {};
  bool flat = true;
  for (size_t n = 0; n < count; ++n) {
    first.operands[n] = operands[n]->bytes;
    first.advances[n] = operands[n]->size == y.size;
    widths[n] = operands[n]->width();
    flat &= first.advances[n] || operands[n]->size == 1;
  }
  const size_t result_width = y.width();
  const auto run_row = [&](int64_t position, int64_t length, const Walk<3>::Offsets& at) {
    Row row = first;
    for (size_t n = 0; n < 3; ++n) row.operands[n] += at[n] * widths[n];
    row.results += position * result_width;
    row.length = length;
    operation.kernel(row);
  };
  if (flat) {
    return parallel_for(call.threads(), y.size, operation.grain, [&](int64_t begin, int64_t end) {
      const bool* advances = first.advances;
      run_row(begin, end - begin, {begin * advances[0], begin * advances[1], begin * advances[2]});
    });
  }

  Shape strides[3];
  for (size_t n = 0; n < count; ++n) {
    strides[n] = broadcast_strides(in_memory_order(operands[n]->shape, rank, layout), rank);
  }
  strides[2].resize(rank, 0);
  const Walk<3> walk(in_memory_order(shape, rank, layout), {strides[0], strides[1], strides[2]});
  for (size_t n = 0; n < count; ++n) first.advances[n] = walk.steps()[n] != 0;
  parallel_for(call.threads(), y.size, operation.grain,
               [&](int64_t begin, int64_t end) { walk.rows(begin, end, run_row); });
}

}  // namespace ortcore::cpu

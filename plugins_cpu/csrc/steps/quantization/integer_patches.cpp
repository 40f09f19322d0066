#include "steps/quantization/integer_patches.h"

#include <algorithm>
#include <cstring>

#include "parallel/parallel_for.h"
#include "steps/quantization/integer_operands.h"

namespace ortcore::cpu {
namespace {

// One axis of the padded copy. Where strides or dilations leave most positions unread, it holds
// each output's taps in turn instead, so the copy is never larger than the patches themselves.
struct PaddedAxis {
  PaddedAxis() = default;
  explicit PaddedAxis(const WindowAxis& given) : axis(given) {
    const int64_t span = axis.source(axis.output - 1, axis.kernel - 1) + axis.before + 1;
    size = std::min(span, checked_multiply(axis.output, axis.kernel));
    is_gathered = size < span;
  }

  // The input that a position holds, which is out of range for padding.
  int64_t source(int64_t position) const {
    return is_gathered ? axis.source(position / axis.kernel, position % axis.kernel)
                       : position - axis.before;
  }
  bool is_inside(int64_t source) const { return source >= 0 && source < axis.input; }
  WindowAxis in_copy() const {
    return {size, axis.output, axis.kernel, is_gathered ? axis.kernel : axis.stride,
            is_gathered ? 1 : axis.dilation};
  }

  WindowAxis axis;
  int64_t size = 0;
  bool is_gathered = false;
};

void copy_line(const PaddedAxis& last, const uint8_t* from, int64_t channels, uint8_t flip,
               uint8_t padding, uint8_t* to) {
  const auto copy = [&](int64_t position, int64_t count) {
    const uint8_t* pixels = from + last.source(position) * channels;
    if (flip) {
      integer_gemm_kernels().copy_row(pixels, flip, to + position * channels, count * channels);
    } else {
      std::memcpy(to + position * channels, pixels, count * channels);
    }
  };
  if (!from || last.is_gathered) {
    std::memset(to, padding, last.size * channels);
    for (int64_t position = 0; from && position < last.size; ++position) {
      if (last.is_inside(last.source(position))) copy(position, 1);
    }
    return;
  }
  const Interval inside = steps_within(-last.axis.before, 1, last.size, last.axis.input);
  std::memset(to, padding, inside.begin * channels);
  if (inside.size()) copy(inside.begin, inside.size());
  std::memset(to + inside.end * channels, padding, (last.size - inside.end) * channels);
}

// Makes the padded copy, and changes `window` to describe it.
const uint8_t* padded_copy(Call& call, const Slot& x, Window& window, uint8_t padding) {
  SmallVector<PaddedAxis> axes;
  int64_t lines = x.shape[0];
  for (WindowAxis& axis : window) {
    axes.push_back(PaddedAxis(axis));
    axis = axes.back().in_copy();
    if (axes.size() < window.size()) lines = checked_multiply(lines, axis.input);
  }
  const PaddedAxis& last = axes.back();
  const int64_t channels = x.shape[1], line_bytes = checked_multiply(last.size, channels);
  const uint8_t flip = flip_to(ElementType::UInt8, x.type);
  uint8_t* copy = call.scratch<uint8_t>(checked_add(checked_multiply(lines, line_bytes), 64));
  if (line_bytes == 0) return copy;
  parallel_for(call.threads(), lines, 1 + (1 << 15) / line_bytes, [&](int64_t line, int64_t end) {
    for (; line < end; ++line) {
      int64_t rest = line, offset = 0, stride = last.axis.input * channels;
      bool is_inside = true;
      for (size_t n = axes.size() - 1; is_inside && n-- > 0; rest /= axes[n].size) {
        const int64_t source = axes[n].source(rest % axes[n].size);
        is_inside = axes[n].is_inside(source);
        if (is_inside) offset += source * stride;
        stride *= axes[n].axis.input;
      }
      copy_line(last, is_inside ? bytes_of(x) + rest * stride + offset : nullptr, channels, flip,
                padding, copy + line * line_bytes);
    }
  });
  return copy;
}

// Puts an outer axis of `size` positions, `step` bytes apart, around the first `count` offsets.
void add_axis(int64_t* offsets, int64_t& count, int64_t size, int64_t step) {
  for (int64_t i = 1, inner = count; i < size; ++i) {
    for (int64_t k = 0; k < inner; ++k) offsets[i * inner + k] = offsets[k] + i * step;
  }
  count *= size;
}

}  // namespace

IntegerPatches find_patches(Call& call, const Slot& x, const Window& given, uint8_t padding,
                            bool overreads) {
  Window window = given;
  const bool reads_padding = std::ranges::any_of(window, [](const WindowAxis& axis) {
    return axis.before != 0 || axis.source(axis.output - 1, axis.kernel - 1) >= axis.input;
  });
  const bool copies = reads_padding || overreads || x.type != ElementType::UInt8;
  const uint8_t* bytes = copies ? padded_copy(call, x, window, padding) : bytes_of(x);

  int64_t pixels = x.shape[0], taps = 1;
  for (const WindowAxis& axis : window) {
    pixels *= axis.output;
    taps = checked_multiply(taps, axis.kernel);
  }
  int64_t *pixel_offsets = call.scratch<int64_t>(pixels),
          *tap_offsets = call.scratch<int64_t>(taps);
  pixel_offsets[0] = tap_offsets[0] = 0;
  pixels = taps = 1;
  int64_t stride = x.shape[1];
  for (size_t n = window.size(); n-- > 0; stride *= window[n].input) {
    // A step that is never taken may be too large to multiply.
    const WindowAxis& axis = window[n];
    if (axis.output > 1) add_axis(pixel_offsets, pixels, axis.output, axis.stride * stride);
    if (axis.kernel > 1) add_axis(tap_offsets, taps, axis.kernel, axis.dilation * stride);
  }
  add_axis(pixel_offsets, pixels, x.shape[0], stride);
  return {bytes, pixel_offsets, tap_offsets};
}

}  // namespace ortcore::cpu

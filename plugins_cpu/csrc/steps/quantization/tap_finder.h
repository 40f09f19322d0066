// Where the inputs of a convolution lie, in a channels-last tensor of bytes.
#pragma once

#include <algorithm>
#include <cstring>
#include <ranges>

#include "steps/convolution/window.h"
#include "steps/quantization/integer_operands.h"

namespace ortcore::cpu {

struct IntegerGeometry {
  Window window;
  int64_t channels, filters, groups;
  int64_t taps = 1, inputs = 1, outputs = 1;  // The last two count the pixels of one image.
};

// Finds what each output pixel reads. Pixels are counted over all the images.
class TapFinder {
 public:
  TapFinder(Call& call, const Slot& x, const IntegerGeometry& geometry, uint8_t padding)
      : geometry_(geometry), x_(bytes_of(x)), offsets_(call.scratch<uint64_t>(geometry.taps)) {
    padding_ = call.scratch<uint8_t>(geometry.channels);
    std::memset(padding_, padding, geometry.channels);
    // These wrap only if the window is larger than the input, and are then never used.
    for (int64_t tap = 0; tap < geometry.taps; ++tap) {
      uint64_t offset = 0, stride = geometry.channels, rest = tap;
      for (const WindowAxis& axis : geometry.window | std::views::reverse) {
        offset += rest % axis.kernel * axis.dilation * stride;
        rest /= axis.kernel;
        stride *= axis.input;
      }
      offsets_[tap] = offset;
    }
  }

  // For each of `count` pixels, writes where the channels of each tap lie, padding included.
  void find(int64_t pixel, int64_t count, const uint8_t** found) const {
    const Window& window = geometry_.window;
    const int64_t taps = geometry_.taps, channels = geometry_.channels;
    Shape position(window.size(), 0);
    int64_t image = pixel;
    for (size_t n = window.size(); n-- > 0; image /= window[n].output) {
      position[n] = image % window[n].output;
    }
    for (const int64_t end = pixel + count; pixel < end; ++pixel, found += taps) {
      uint64_t corner = image;
      bool is_inside = true;
      for (size_t n = 0; n < window.size(); ++n) {
        const WindowAxis& axis = window[n];
        const int64_t start = axis.source(position[n], 0);
        is_inside &= start >= 0 && axis.source(position[n], axis.kernel - 1) < axis.input;
        corner = corner * axis.input + start;
      }
      if (is_inside) {
        const uint8_t* first = x_ + corner * channels;
        for (int64_t tap = 0; tap < taps; ++tap) found[tap] = first + offsets_[tap];
      } else {
        std::fill_n(found, taps, padding_);
        for_each_tap(window, false, pixel % geometry_.outputs, [&](int64_t source, int64_t tap) {
          found[tap] = x_ + (image * geometry_.inputs + source) * channels;
        });
      }
      size_t n = window.size();
      for (; n > 0 && ++position[n - 1] == window[n - 1].output; --n) position[n - 1] = 0;
      image += n == 0;
    }
  }

 private:
  const IntegerGeometry& geometry_;
  const uint8_t* x_;
  uint64_t* offsets_;
  uint8_t* padding_;
};

}  // namespace ortcore::cpu

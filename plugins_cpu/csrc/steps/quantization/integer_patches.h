// Where the patches of a convolution lie, in a channels-last tensor of unsigned bytes.
#pragma once

#include "steps/convolution/window.h"

namespace ortcore::cpu {

// Tap t of output pixel p reads the channels at `bytes + pixel_offsets[p] + tap_offsets[t]`. Pixels
// are counted over all the images. Taps that are neighbours along an undilated last axis are
// neighbours in memory.
struct IntegerPatches {
  const uint8_t* bytes;
  const int64_t *pixel_offsets, *tap_offsets;
};

// Reads `x` in place if it can. Otherwise it makes a copy that is unsigned and includes the
// padding, whose unsigned value is `padding`. With `overreads`, 64 bytes after the last pixel can
// be read.
IntegerPatches find_patches(Call& call, const Slot& x, const Window& window, uint8_t padding,
                            bool overreads);

}  // namespace ortcore::cpu

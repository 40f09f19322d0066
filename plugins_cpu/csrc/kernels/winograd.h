// The transforms of Winograd's minimal filtering for 3 x 3 filters, on the calling thread. A tile
// of n x n outputs takes (n + 2) x (n + 2) products for each pair of channels, in place of 9 n n.
// See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
#pragma once

#include "kernels/elementwise.h"
#include "simd/isa.h"

namespace ortcore::cpu {

// Tiles of 4 interpolate at 0, infinity, and plus and minus these. They are exact in binary, and
// lose fewer digits than 1 and 2 do.
inline constexpr float kWinogradNear = 0.625f, kWinogradFar = 1.5f;

// One tile's transformed values are `channels` contiguous floats for each position, row-major, and
// the positions lie `position_stride` apart. There are at least as many channels as a vector holds.
struct WinogradOutput {
  const float* transformed;
  int64_t position_stride;
  int64_t channels;
  int64_t rows, columns;  // Those of the tile that lie within the image.
  float* y;
  int64_t row_stride;
  const float* bias;    // May be null.
  const float* addend;  // May be null; or `y`, if the channels fill whole vectors.
  Unary activation;
};

struct WinogradTransforms {
  // `pixels` has a pointer to the channels of each position's input.
  void (*input)(const float* const* pixels, int64_t channels, float* transformed,
                int64_t position_stride);
  void (*output)(const WinogradOutput& tile);
};

struct WinogradKernels {
  WinogradTransforms two, four;
};

ORTCORE_KERNEL_FAMILY(WinogradKernels, winograd_kernels)

}  // namespace ortcore::cpu

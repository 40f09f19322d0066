// The transforms of Winograd's minimal filtering for 3 x 3 filters, on the calling thread. A tile
// of 2 x 2 outputs takes 16 multiplications for each pair of channels, in place of 36.
// See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
//
// Each output of such a tile is computed from the nine pixels of its own window and no others.
// That is not so for larger tiles, where other pixels cancel only up to rounding.
#pragma once

#include "kernels/elementwise.h"
#include "simd/isa.h"

namespace ortcore::cpu {

inline constexpr int kWinogradOutputs = 2, kWinogradInputs = 4;  // Along a side of a tile.
inline constexpr int kWinogradPositions = kWinogradInputs * kWinogradInputs;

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
  const float* addend;  // May be null, but not `y`.
  Unary activation;
  // Null, or the tile's sums as [row, column, channel], which replace those that are not finite.
  const float* direct_sums = nullptr;
};

struct WinogradKernels {
  // `pixels` has a pointer to the channels of each position's input.
  void (*input)(const float* const* pixels, int64_t channels, float* transformed,
                int64_t position_stride);
  // Returns false if any sum was NaN or infinite, before the bias, addend and activation.
  bool (*output)(const WinogradOutput& tile);
};

ORTCORE_KERNEL_FAMILY(WinogradKernels, winograd_kernels)

}  // namespace ortcore::cpu

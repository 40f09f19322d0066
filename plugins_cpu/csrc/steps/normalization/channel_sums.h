// Sums over the spatial axes of a tensor [N, C, spatial...], in whichever layout it has.
#pragma once

#include "engine/step.h"

namespace ortcore::cpu {

// Refuses a tensor with no axis of channels.
void require_channels(const Slot& x);

// Returns, in scratch, a sum for each image and channel: of x, or of the square of x - mean where
// `means` is not null. T is float or double. The order of the additions depends on the shape alone.
template <typename T>
double* channel_sums(Call& call, const Slot& x, const T* means = nullptr);

}  // namespace ortcore::cpu

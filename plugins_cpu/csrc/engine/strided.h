// Copies of elements, whatever their type, shared among threads when they are large.
#pragma once

#include "engine/checks.h"

namespace ortcore::cpu {

// The fewest bytes that are worth giving to a thread.
inline constexpr int64_t kGrainNbytes = 32 << 10;

// Returns how many items of `nbytes` each add up to that size.
inline int64_t grain_for(int64_t nbytes) { return kGrainNbytes / (nbytes ? nbytes : 1) + 1; }

void copy_bytes(std::byte* to, const std::byte* from, size_t nbytes, int threads);

// Strides count elements of `width` bytes. Those of the source may be zero or negative.
void copy_strided(std::byte* to, Dimensions to_strides, const std::byte* from,
                  Dimensions from_strides, size_t width, Dimensions shape, int threads);

// The same, into a row-major target.
inline void gather_strided(std::byte* to, const std::byte* from, size_t width, Dimensions shape,
                           Dimensions from_strides, int threads) {
  copy_strided(to, strides_of(shape), from, from_strides, width, shape, threads);
}

inline void fill(std::byte* to, const std::byte* element, size_t width, int64_t count,
                 int threads) {
  copy_strided(to, Shape{1}, element, Shape{0}, width, Shape{count}, threads);
}

}  // namespace ortcore::cpu

// Reads the blocks of a panel that is laid out as kernels/block_weights.h describes.
#pragma once

#include "kernels/block_weights.h"
#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {

// Narrow panels divide evenly among threads, and leave registers for both integer and float sums.
inline constexpr int kBlockVectors = 2, kBlockWidth = kBlockVectors * kLanes;

ORTCORE_INLINE Bits load_words(const uint32_t* words) {
  Bits v;
  __builtin_memcpy(&v, words, sizeof v);
  return v;
}

ORTCORE_INLINE Floats to_floats(Bits v) { return __builtin_convertvector(Integers(v), Floats); }

// Prefetches what lies a fixed distance after `Count` words. That runs on into the next panel,
// which is usually the same thread's next task.
template <int Count>
ORTCORE_INLINE void prefetch_ahead(const uint32_t* words) {
  constexpr uintptr_t kDistance = 4096;
  ORTCORE_UNROLL
  for (int offset = 0; offset < 4 * Count; offset += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(words) + kDistance + offset));
  }
}

// The start of one block.
struct BlockHeader {
  ORTCORE_INLINE BlockHeader(const BlockLayout& layout, const uint32_t* block) : weights(block) {
    read(layout.scale_bits, scales);
    if (layout.zero_bits) read(layout.zero_bits, zeros);
  }

  Floats scales[kBlockVectors];
  Floats zeros[kBlockVectors] = {};  // Only if the layout has them.
  const uint32_t* weights;

 private:
  ORTCORE_INLINE void read(int bits, Floats (&values)[kBlockVectors]) {
    const Bits first = load_words(weights);
    prefetch_ahead<kLanes>(weights);
    if (bits == 16) {
      values[0] = Floats(first << 16);
      values[1] = Floats(first & 0xffff0000u);
      weights += kLanes;
    } else {
      values[0] = Floats(first);
      values[1] = Floats(load_words(weights + kLanes));
      prefetch_ahead<kLanes>(weights + kLanes);
      weights += kBlockWidth;
    }
  }
};

}  // namespace ortcore::cpu::ORTCORE_ISA

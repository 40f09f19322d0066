// KV caches: how they are viewed, and how new tokens are added to them.
#pragma once

#include <span>

#include "math/decoding.h"
#include "steps/attention/heads.h"

namespace ortcore::cpu {

// Keys or values as [batch, heads, tokens, depth], in the format in which they are stored. Only a
// view of an output or a temporary may be written.
struct CacheView {
  CacheView() = default;
  CacheView(const HeadView& floats);

  // Views a tensor as `HeadView::of` does. It may be float32 or float16.
  static CacheView of(const char* name, const Slot& slot, int64_t heads = 0);
  // Views row-major elements with the four axes of `shape`. An integer format needs `scales`.
  static CacheView dense(const std::byte* data, CacheFormat format, Dimensions shape,
                         const float* scales = nullptr);

  Shape shape() const { return {batch, heads, tokens, depth}; }
  CacheFormat format() const { return rows.first.format; }
  std::byte* row(int64_t item, int64_t head, int64_t token) const {
    return const_cast<std::byte*>(rows.at(item, head).row(token));
  }
  const float* scales(int64_t head) const {
    return rows.scales ? rows.scales + head * depth : nullptr;
  }

  // Returns the first `count` tokens as float32, in a temporary unless they are stored that way.
  HeadView floats(Call& call, int64_t count) const;

  CacheHeads rows;
  int64_t batch = 0, heads = 0, tokens = 0, depth = 0;
};

// Refuses any type but float32 and float16.
CacheFormat float_format(ElementType type);

// What one batch item's cache holds after a step: `kept` of its old tokens, and then `added` new
// ones. Only a sliding window leaves out the first `evicted` of the old, or `skipped` of the new.
struct CacheGrowth {
  int64_t kept, added;
  int64_t evicted = 0, skipped = 0;
};

// Fills `present`, which has the format of `past`. If the two are the same memory, only the rows
// that change are written. If they have one length, they stand for such a shared buffer, whose
// unused tail stays as it was; any other tail is zeros. `past` has no data if there is none.
// `growths` has one element for each batch item, or one for all.
void extend_cache(Call& call, const CacheView& past, const HeadView& fresh,
                  const CacheView& present, std::span<const CacheGrowth> growths);

// Returns the call's output number `index`, in the memory of `past` if it can be. With no `past`,
// it has the type `otherwise`.
Slot& present_output(Call& call, size_t index, const Slot* past, Dimensions shape,
                     ElementType otherwise = ElementType::Float32);

}  // namespace ortcore::cpu

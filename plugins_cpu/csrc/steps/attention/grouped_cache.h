// GroupQueryAttention's KV cache, which may be quantised, a sliding window, or another layer's.
#pragma once

#include <optional>

#include "steps/attention/cache.h"

namespace ortcore::cpu {

class GroupedCache {
 public:
  // One step's tokens. The counts are of the whole sequence, whatever the cache still holds.
  struct Tokens {
    std::span<const CacheGrowth> growths;
    Dimensions lengths;  // Each item's length after the step, without padding.
    int64_t total;       // The longest of those or, if `total_is_bound`, at least that.
    bool total_is_bound;
  };

  explicit GroupedCache(const Attributes& attributes);

  // Adds `fresh` to `past` as the call's output number `output`, and returns what to attend to.
  CacheView extend(Call& call, size_t output, const Slot* past, const Slot* scale,
                   const HeadView& fresh, const Tokens& tokens) const;

  // Returns the position in its sequence of an item's first row in the result of `extend`.
  int64_t first_position(const Slot* past, const Tokens& tokens, size_t item) const;

 private:
  const float* scales(Call& call, const Slot* given, const HeadView& fresh) const;
  CacheView view(const Slot& slot, const float* scales) const;

  // Returns how many of a sequence's first `length` tokens a sliding window has evicted.
  int64_t evicted(int64_t length, int64_t capacity) const;
  // Whether the step evicts keys that its own first queries attend to.
  bool evicts_too_soon(const Tokens& tokens, int64_t capacity) const;
  CacheView slide(Call& call, size_t output, const Slot& past, const float* scales,
                  const HeadView& fresh, const Tokens& tokens) const;

  std::optional<CacheFormat> quantized_;
  bool per_channel_;
  int64_t window_;  // Zero unless the cache slides.
};

}  // namespace ortcore::cpu

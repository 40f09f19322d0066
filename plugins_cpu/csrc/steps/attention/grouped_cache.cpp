#include "steps/attention/grouped_cache.h"

#include <algorithm>
#include <vector>

namespace ortcore::cpu {
namespace {

int quantization(const Attributes& attributes, const char* name) {
  return attributes.has(name) ? attributes.choice(name, {"NONE", "PER_TENSOR", "PER_CHANNEL"}) : 0;
}

ElementType type_of(CacheFormat format) {
  return format == CacheFormat::Int8 ? ElementType::Int8 : ElementType::UInt8;
}

}  // namespace

GroupedCache::GroupedCache(const Attributes& attributes)
    : per_channel_(quantization(attributes, "k_quant_type") == 2), window_(0) {
  const int kind = quantization(attributes, "k_quant_type");
  if (kind != quantization(attributes, "v_quant_type")) {
    refuse("k_quant_type and v_quant_type must be the same");
  }
  if (kind) {
    const int64_t bits = attributes.integer("kv_cache_bit_width", 0);
    if (bits != 8 && bits != 4) refuse("kv_cache_bit_width is ", bits, ", not 8 or 4");
    quantized_ = bits == 8 ? CacheFormat::Int8 : CacheFormat::Int4;
  }
  if (attributes.flag("sliding_window_cache")) {
    window_ = attributes.integer("local_window_size", -1);
    if (window_ <= 0) refuse("sliding_window_cache needs a positive local_window_size");
  }
}

CacheView GroupedCache::extend(Call& call, size_t output, const Slot* past, const Slot* scale,
                               const HeadView& fresh, const Tokens& tokens) const {
  const float* factors = scales(call, scale, fresh);
  if (window_ && (!past || fresh.tokens == 0)) {
    refuse("sliding_window_cache needs past_key and past_value, and new keys of the layer's own");
  }
  if (window_) return slide(call, output, *past, factors, fresh, tokens);

  const CacheView old = past ? view(*past, factors) : CacheView{};
  if (tokens.total - fresh.tokens > old.tokens && !tokens.total_is_bound) {
    refuse("total_sequence_length is ", tokens.total, ", but there are only ", old.tokens,
           " past and ", fresh.tokens, " new tokens");
  }
  const int64_t width = quantized_ ? nbytes_of(*quantized_, fresh.depth) : fresh.depth;
  const Shape shape = {fresh.batch, fresh.heads, std::max(tokens.total, old.tokens), width};
  std::span<const CacheGrowth> growths = tokens.growths;
  std::vector<CacheGrowth> borrowed;
  if (fresh.tokens == 0) {  // A layer that borrows another's cache finds all its keys there.
    if (past && past->shape == shape) {
      call.pass(output, *past);
      return old;
    }
    for (int64_t length : tokens.lengths) borrowed.push_back({length, 0});
    growths = borrowed;
  }
  const ElementType type = quantized_ ? type_of(*quantized_) : ElementType::Float32;
  const CacheView present = view(present_output(call, output, past, shape, type), factors);
  extend_cache(call, old, fresh, present, growths);
  return present;
}

int64_t GroupedCache::first_position(const Slot* past, const Tokens& tokens, size_t item) const {
  if (!window_) return 0;
  const int64_t capacity = past->shape[2];
  const bool is_staged = evicts_too_soon(tokens, capacity);
  return evicted(is_staged ? tokens.growths[item].kept : tokens.lengths[item], capacity);
}

// Returns a scale for each head and channel, or null if the cache is not quantised.
const float* GroupedCache::scales(Call& call, const Slot* given, const HeadView& fresh) const {
  if (!quantized_) return nullptr;
  if (*quantized_ == CacheFormat::Int4 && fresh.depth % 2) {
    refuse("a 4-bit cache cannot hold heads of the odd size ", fresh.depth);
  }
  const int64_t channels = fresh.heads * fresh.depth, wanted = per_channel_ ? channels : 1;
  if (!given || given->size != wanted) {
    refuse("k_scale and v_scale must each have ", wanted, " elements, but one has ",
           given ? given->size : 0);
  }
  if (per_channel_) return given->data<float>();
  float* repeated = call.scratch<float>(channels);
  std::fill_n(repeated, channels, given->scalar<float>());
  return repeated;
}

CacheView GroupedCache::view(const Slot& slot, const float* scales) const {
  if (slot.rank() != 4) refuse("a cache has ", slot.rank(), " axes where 4 were expected");
  if (!quantized_) return CacheView::of("the cache", slot);
  slot.require(type_of(*quantized_));
  Shape shape = slot.shape;
  if (*quantized_ == CacheFormat::Int4) shape[3] = checked_multiply(shape[3], 2);
  return CacheView::dense(slot.bytes, *quantized_, shape, scales);
}

// The operator fixes the layout. A full cache evicts all but the last `window_ - 1` tokens at
// once, so the more room there is beyond the window, the more seldom it moves any.
int64_t GroupedCache::evicted(int64_t length, int64_t capacity) const {
  const int64_t at_once = capacity - window_ + 1;
  return length <= capacity ? 0 : ((length - capacity - 1) / at_once + 1) * at_once;
}

bool GroupedCache::evicts_too_soon(const Tokens& tokens, int64_t capacity) const {
  for (size_t item = 0; item < tokens.lengths.size(); ++item) {
    const int64_t first_seen = std::max<int64_t>(tokens.growths[item].kept - window_ + 1, 0);
    if (evicted(tokens.lengths[item], capacity) > first_seen) return true;
  }
  return false;
}

CacheView GroupedCache::slide(Call& call, size_t output, const Slot& past, const float* scales,
                              const HeadView& fresh, const Tokens& tokens) const {
  const CacheView old = view(past, scales);
  const int64_t capacity = old.tokens;
  if (capacity < window_) {
    refuse("a sliding cache of ", capacity, " tokens cannot hold a window of ", window_);
  }
  std::vector<CacheGrowth> stored, staged;
  for (size_t item = 0; item < tokens.lengths.size(); ++item) {
    const int64_t before = tokens.growths[item].kept, after = tokens.lengths[item];
    const int64_t held = before - evicted(before, capacity);
    const int64_t gone = evicted(after, capacity) - evicted(before, capacity);
    const int64_t old_gone = std::min(gone, held), new_gone = gone - old_gone;
    stored.push_back({held - old_gone, after - before - new_gone, old_gone, new_gone});
    staged.push_back({held, after - before});
  }
  std::optional<CacheView> whole;
  if (evicts_too_soon(tokens, capacity)) {
    Shape shape = past.shape;
    shape[2] = 0;
    for (const CacheGrowth& each : staged) shape[2] = std::max(shape[2], each.kept + each.added);
    whole = view(call.temporary(past.type, shape), scales);
    extend_cache(call, old, fresh, *whole, staged);
  }
  const CacheView present = view(call.output_in_place(output, past, past.shape), scales);
  extend_cache(call, old, fresh, present, stored);
  return whole.value_or(present);
}

}  // namespace ortcore::cpu

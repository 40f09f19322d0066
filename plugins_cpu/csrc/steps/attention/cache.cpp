#include "steps/attention/cache.h"

#include <algorithm>
#include <cstring>

#include "engine/strided.h"

namespace ortcore::cpu {
namespace {

void check_growth(const CacheView& past, const HeadView& fresh, const CacheView& present,
                  std::span<const CacheGrowth> growths) {
  if (past.rows.first.data &&
      (past.batch != fresh.batch || past.heads != fresh.heads || past.depth != fresh.depth)) {
    refuse("a cache of shape ", past.shape(), " cannot take heads of shape ", fresh.shape());
  }
  for (const auto [kept, added, evicted, skipped] : growths) {
    if (kept < 0 || kept > past.tokens - evicted) {
      refuse("the cache holds ", past.tokens, " tokens, where ", kept, " are said to be past");
    }
    if (added < 0 || added > fresh.tokens - skipped || added > present.tokens - kept) {
      refuse(added, " of ", fresh.tokens, " new tokens cannot follow ", kept, " in a cache for ",
             present.tokens);
    }
  }
}

}  // namespace

CacheFormat float_format(ElementType type) {
  if (type == ElementType::Float16) return CacheFormat::Float16;
  if (type != ElementType::Float32) refuse("a cache is ", type, " where floats were expected");
  return CacheFormat::Float32;
}

CacheView::CacheView(const HeadView& x)
    : rows{{reinterpret_cast<const std::byte*>(x.data), 4 * x.token_stride, CacheFormat::Float32,
            nullptr, 4 * x.batch_stride},
           4 * x.head_stride},
      batch(x.batch),
      heads(x.heads),
      tokens(x.tokens),
      depth(x.depth) {}

CacheView CacheView::of(const char* name, const Slot& slot, int64_t heads) {
  if (float_format(slot.type) == CacheFormat::Float32) return HeadView::of(name, slot, heads);
  Slot same_shape = slot;  // Only its strides are used, and those of float16 are half as long.
  same_shape.type = ElementType::Float32;
  CacheView view = HeadView::of(name, same_shape, heads);
  view.rows.first.format = CacheFormat::Float16;
  view.rows.first.stride /= 2;
  view.rows.first.batch_stride /= 2;
  view.rows.head_stride /= 2;
  return view;
}

CacheView CacheView::dense(const std::byte* data, CacheFormat format, Dimensions shape,
                           const float* scales) {
  const int64_t row_nbytes = nbytes_of(format, shape[3]), head_nbytes = shape[2] * row_nbytes;
  CacheView view;
  view.rows = {{data, row_nbytes, format, nullptr, shape[1] * head_nbytes}, head_nbytes, 0, scales};
  view.batch = shape[0], view.heads = shape[1], view.tokens = shape[2], view.depth = shape[3];
  return view;
}

HeadView CacheView::floats(Call& call, int64_t count) const {
  const CacheRows& first = rows.first;
  if (format() == CacheFormat::Float32 && !first.beams) {
    auto* data = reinterpret_cast<float*>(const_cast<std::byte*>(first.data));
    return {data,
            batch,
            heads,
            count,
            depth,
            first.batch_stride / 4,
            rows.head_stride / 4,
            first.stride / 4};
  }
  const Shape wanted = {batch, heads, count, depth};
  const HeadView y = HeadView::of("the cache", call.temporary(ElementType::Float32, wanted));
  for_each_row(call, y, [&](int64_t item, int64_t head, int64_t token) {
    kv_cache_kernels().decode(row(item, head, token), depth, scales(head), format(),
                              y.row(item, head, token));
  });
  return y;
}

void extend_cache(Call& call, const CacheView& past, const HeadView& fresh,
                  const CacheView& present, std::span<const CacheGrowth> growths) {
  check_growth(past, fresh, present, growths);
  if (!product(present.shape())) return;
  const bool in_place = past.rows.first.data == present.rows.first.data;
  const int64_t nbytes = present.rows.first.stride;
  const auto extend = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t item = index / present.heads, head = index % present.heads;
      const auto [kept, added, evicted, skipped] = growths[growths.size() == 1 ? 0 : item];
      std::byte* const first = present.row(item, head, 0);
      if (kept && (evicted || !in_place)) {
        std::memmove(first, past.row(item, head, evicted), kept * nbytes);
      }
      for (int64_t token = 0; token < added; ++token) {
        kv_cache_kernels().encode(fresh.row(item, head, skipped + token), fresh.depth,
                                  present.scales(head), present.format(),
                                  first + (kept + token) * nbytes);
      }
      if (in_place) continue;
      const int64_t used = kept + added, tail_nbytes = (present.tokens - used) * nbytes;
      if (past.tokens == present.tokens) {
        std::memcpy(first + used * nbytes, past.row(item, head, used), tail_nbytes);
      } else {
        std::memset(first + used * nbytes, 0, tail_nbytes);
      }
    }
  };
  const bool moves = !in_place || std::ranges::any_of(growths, &CacheGrowth::evicted);
  parallel_for(call.threads(), present.batch * present.heads,
               grain_for((moves ? present.tokens : fresh.tokens) * nbytes), extend);
}

Slot& present_output(Call& call, size_t index, const Slot* past, Dimensions shape,
                     ElementType otherwise) {
  return past ? call.output_in_place(index, *past, shape) : call.output(index, otherwise, shape);
}

}  // namespace ortcore::cpu

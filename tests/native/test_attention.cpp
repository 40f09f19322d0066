#include <algorithm>

#include "harness.h"
#include "kernels/kv_cache.h"
#include "math/attention.h"

namespace ortcore::cpu::testing {
namespace {

enum Variant {
  kMask = 1,
  kMaskPerQuery = 2,
  kCausal = 4,
  kGrouped = 8,
  kZeroNan = 16,
  kNotFinite = 32,
  kVariants = 64,
};

void check_query(const Head& head, int64_t i) {
  const int64_t keys =
      head.causal ? std::clamp<int64_t>(head.past + i + 1, 0, head.keys) : head.keys;
  std::vector<double> weights(keys);
  double peak = -kInf, total = 0;
  for (int64_t j = 0; j < keys; ++j) {
    for (int64_t d = 0; d < head.depth; ++d) {
      weights[j] += double{head.scale} * *head.q.from(i, d).data * *head.k.from(j, d).data;
    }
    if (head.mask.data) weights[j] += *head.mask.from(i, j).data;
    peak = std::fmax(peak, weights[j]);
  }
  for (double& weight : weights) total += weight = std::exp(weight - peak);
  for (int64_t d = 0; d < head.value_depth; ++d) {
    double want = keys > 0 || head.keys == 0 || head.zero_nan ? 0 : kNan;
    for (int64_t j = 0; j < keys; ++j) {
      want +=
          (head.zero_nan && std::isnan(total) ? 0 : weights[j] / total) * *head.v.from(j, d).data;
    }
    check_near(head.output[i * head.output_stride + d], want, 3e-6);
  }
}

// The operands are [batch, tokens, heads, depth], so each head is read in place.
void check_attention(int64_t queries, int64_t keys, int64_t depth, int64_t value_depth,
                     int variant) {
  describe({queries, keys, depth, value_depth, variant});
  const int64_t batch = 2, heads = 2, group = variant & kGrouped ? 2 : 1, kv_heads = heads / group;
  const int64_t mask_rows = variant & kMaskPerQuery ? queries : 1;
  auto q = random_floats(batch * queries * heads * depth);
  auto k = random_floats(batch * keys * kv_heads * depth);
  auto v = random_floats(batch * keys * kv_heads * value_depth);
  auto mask = random_floats(batch * mask_rows * keys);
  for (float& element : mask) element = element < -0.5f ? -kInf : 4 * element;
  // Whole blocks of keys are hidden from the first query.
  std::fill_n(mask.begin(), std::min<int64_t>(keys, 140), -kInf);
  if (variant & kNotFinite && keys > 0) q.back() = kNan, v[v.size() / batch] = kNan;
  std::vector<float> y(batch * queries * heads * value_depth, 7);

  const Head first = {queries,
                      keys,
                      depth,
                      value_depth,
                      {q.data(), heads * depth},
                      {k.data(), kv_heads * depth},
                      {v.data(), kv_heads * value_depth},
                      {variant & kMask ? mask.data() : nullptr, mask_rows > 1 ? keys : 0},
                      y.data(),
                      heads * value_depth,
                      0.7f,
                      (variant & kCausal) != 0,
                      std::max<int64_t>(keys - queries, 0),
                      (variant & kZeroNan) != 0};
  const Attention attention = {first,
                               batch,
                               heads,
                               group,
                               {queries * heads * depth, depth},
                               {keys * kv_heads * depth, depth},
                               {keys * kv_heads * value_depth, value_depth},
                               {mask_rows * keys, 0},
                               {queries * heads * value_depth, value_depth}};
  std::vector<float> scratch(attention_scratch_size(attention, 0), kNan);
  attend(attention, scratch.data(), 0);

  for (int64_t item = 0; item < batch; ++item) {
    for (int64_t number = 0; number < heads; ++number) {
      Head head = first;
      head.q = first.q.from(item * queries, number * depth);
      head.k = first.k.from(item * keys, number / group * depth);
      head.v = first.v.from(item * keys, number / group * value_depth);
      if (head.mask.data) head.mask.data += item * mask_rows * keys;
      head.output += (item * queries * heads + number) * value_depth;
      for (int64_t i = 0; i < queries; ++i) check_query(head, i);
    }
  }
}

TEST(kernels, attention_is_right_in_every_variant) {
  for (int variant = 0; variant < kVariants; ++variant) {
    check_attention(1, 150, 16, 20, variant);
    check_attention(5, 150, 3, 2, variant);
    check_attention(18, 9, 5, 7, variant);
  }
}

TEST(kernels, attention_is_right_at_every_edge_of_a_block) {
  int variant = 0;
  for (int64_t queries : {1, 2, 16, 33, 70}) {
    for (int64_t keys : {1, 6, 96, 97, 132, 290}) {
      check_attention(queries, keys, 9, 17, variant = (variant + 23) % kVariants);
    }
  }
  check_attention(200, 200, 4, 5, kCausal);
  check_attention(200, 20, 5, 4, kGrouped | kMask | kMaskPerQuery | kZeroNan);
  check_attention(1, 33, 64, 64, kGrouped);
  check_attention(1, 2100, 70, 130, kGrouped | kMask);
  check_attention(3, 0, 4, 4, 0);
  check_attention(3, 5, 0, 4, 0);
}

// The rows have exactly their size, so that a sanitiser sees any read past them.
TEST(kernels, a_cache_is_attended_to_as_it_was_encoded) {
  using enum CacheFormat;
  const KvCacheKernels& kernels = kv_cache_kernels();
  for (const auto& [format, error] :
       {std::pair{Float32, 0.}, {Float16, 0x1p-12}, {Int8, 0x1p-3}, {Int4, 0x1p-3}}) {
    for (int64_t depth : {2, 22, 64}) {
      describe({static_cast<int64_t>(format), depth});
      const int64_t nbytes = nbytes_of(format, depth);
      const std::vector<float> x = random_floats(depth), scales(depth, 0.25f);
      const float* factors = format >= Int8 ? scales.data() : nullptr;
      std::vector<std::byte> row(nbytes);
      std::vector<float> stored(depth), q(64, 0.f), result(kSums + depth);
      kernels.encode(x.data(), depth, factors, format, row.data());
      kernels.decode(row.data(), depth, factors, format, stored.data());
      for (int64_t i = 0; i < depth; ++i) check_near(stored[i], x[i], error);

      q[depth - 1] = 1;
      const CacheRows rows = {row.data(), nbytes, format};
      kernels.attend(
          {1, 1, depth, depth, {q.data()}, rows, rows, row.data(), {}, 0, result.data()});
      const double scale = factors ? 0.25 : 1;
      check_near(result[kPeak] * scale, stored.back(), 0);
      for (int64_t i = 0; i < depth; ++i) check_near(result[kSums + i] * scale, stored[i], 1e-6);
    }
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

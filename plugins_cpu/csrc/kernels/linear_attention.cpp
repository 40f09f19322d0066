#include "kernels/linear_attention.h"

#include "simd/vector.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

// A strip keeps three rows in registers: the update, the output and the next token's k @ S.
constexpr int kStripVectors = kRegisters / 8;

// Columns [left, left + kVectors * kLanes) of a strip, or `lanes` of them if `kPartial`.
template <int kVectors, bool kPartial>
struct Columns {
  const StateStrip& strip;
  int64_t left, lanes;

  ORTCORE_INLINE Floats read(const float* row, int j) const {
    return kPartial ? load_first(row, lanes) : load(row + j * kLanes);
  }
  ORTCORE_INLINE void write(float* row, int j, Floats v) const {
    kPartial ? store_first(row, v, lanes) : store(row + j * kLanes, v);
  }

  // Adds the state's rows to `sums`, each times `weight(row)`.
  template <typename Weight>
  ORTCORE_INLINE void accumulate(Matrix state, Weight weight, Floats* sums) const {
    for (int64_t i = 0; i < strip.depth; ++i) {
      const Floats factor = splat(weight(i));
      ORTCORE_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[j] = multiply_add(factor, read(state.from(i, 0).data, j), sums[j]);
      }
    }
  }

  ORTCORE_INLINE void write_output(int64_t token, int64_t query, const Floats* sums) const {
    float* y = strip.output + token * strip.output_stride + query * strip.head_width + left;
    ORTCORE_UNROLL
    for (int j = 0; j < kVectors; ++j) write(y, j, sums[j] * strip.scale);
  }

  // The state is read and written once for each token. Between the first token and the last it
  // lies in `scratch`, where it is contiguous and so spreads evenly over the level 1 cache.
  void advance(float* scratch) const {
    const StateStrip s = strip;
    const auto decayed_key = [&](int64_t token, int64_t i) {
      return *s.k.from(token, i).data * *s.decay.from(token, i).data;
    };
    Matrix state = {s.past + left, s.head_width};
    Floats retrieved[kVectors] = {};
    if (s.beta.data) accumulate(state, [&](int64_t i) { return decayed_key(0, i); }, retrieved);

    for (int64_t token = 0; token < s.tokens; ++token) {
      const bool is_last = token + 1 == s.tokens;
      float* const updated = is_last ? s.present + left : scratch;
      const int64_t stride = is_last ? s.head_width : kVectors * kLanes;
      const int64_t next = is_last ? token : token + 1;
      Floats update[kVectors], output[kVectors] = {};
      ORTCORE_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        update[j] = read(s.v.from(token, left).data, j);
        if (s.beta.data) update[j] = (update[j] - retrieved[j]) * *s.beta.from(token, 0).data;
        retrieved[j] = Floats{};
      }
      for (int64_t i = 0; i < s.depth; ++i) {
        const Floats decay = splat(*s.decay.from(token, i).data);
        const Floats key = splat(*s.k.from(token, i).data), query = splat(*s.q.from(token, i).data);
        const Floats next_key = splat(decayed_key(next, i));
        ORTCORE_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          const Floats row = multiply_add(key, update[j], decay * read(state.from(i, 0).data, j));
          write(updated + i * stride, j, row);
          output[j] = multiply_add(query, row, output[j]);
          retrieved[j] = multiply_add(next_key, row, retrieved[j]);
        }
      }
      state = {updated, stride};
      write_output(token, 0, output);
      for (int64_t query = 1; query < s.queries; ++query) {
        const float* q = s.q.from(token, query * s.depth).data;
        Floats sums[kVectors] = {};
        accumulate(state, [&](int64_t i) { return q[i]; }, sums);
        write_output(token, query, sums);
      }
    }
  }
};

[[gnu::flatten]] void advance(const StateStrip& strip, float* scratch) {
  if (strip.columns == kStripVectors * kLanes) {
    return Columns<kStripVectors, false>{strip, 0, kLanes}.advance(scratch);
  }
  for (int64_t left = 0; left < strip.columns; left += kLanes) {
    Columns<1, true>{strip, left, smaller(kLanes, strip.columns - left)}.advance(scratch);
  }
}

void convolve(const CausalStrip& strip, int64_t position) {
  float* y = strip.y + position * strip.stride;
  const int64_t past = (strip.taps - 1) * strip.dilation;
  for (int64_t left = 0; left < strip.channels; left += kLanes) {
    const int64_t lanes = smaller(kLanes, strip.channels - left);
    Floats sum = strip.bias ? load_first(strip.bias + left, lanes) : Floats{};
    for (int64_t tap = 0; tap < strip.taps; ++tap) {
      const int64_t at = position + tap * strip.dilation;
      const float* x =
          at < past ? strip.history + at * strip.stride : strip.x + (at - past) * strip.stride;
      sum = multiply_add(load_first(x + left, lanes),
                         load_first(strip.weights + tap * strip.stride + left, lanes), sum);
    }
    lanes == kLanes ? store(y + left, sum) : store_first(y + left, sum, lanes);
  }
}

}  // namespace

constinit const LinearAttentionKernels linear_attention_kernels = {kStripVectors * kLanes, advance,
                                                                   convolve};

}  // namespace ortcore::cpu::ORTCORE_ISA

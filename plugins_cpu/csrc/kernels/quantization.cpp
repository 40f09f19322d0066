#include "kernels/quantization.h"

#include "simd/rounding.h"

namespace ortcore::cpu::ORTCORE_ISA {
namespace {

Range widen_range(Range range, const float* x, int64_t count) {
  Floats low = splat(range.low), high = splat(range.high), other_low = low, other_high = high;
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Floats first = load(x + i), second = load(x + i + kLanes);
    low = at_most(low, first), other_low = at_most(other_low, second);
    high = at_least(high, first), other_high = at_least(other_high, second);
  }
  range = {-max_of_lanes(-at_most(low, other_low)), max_of_lanes(at_least(high, other_high))};
  for (; i < count; ++i) {
    if (x[i] < range.low) range.low = x[i];
    if (x[i] > range.high) range.high = x[i];
  }
  return range;
}

// It divides: a product with the reciprocal would round some ties the other way.
void quantize(const float* x, float scale, int32_t zero, bool is_signed, uint8_t* y,
              int64_t count) {
  const int32_t low = is_signed ? -128 : 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store_bytes(y + i, to_codes(load(x + i) / scale, zero, low, low + 255), kLanes);
  }
  if (const int64_t rest = count - i) {
    store_bytes(y + i, to_codes(load_first(x + i, rest) / scale, zero, low, low + 255), rest);
  }
}

void dequantize(const uint8_t* __restrict x, bool is_signed, float scale, int32_t zero,
                float* __restrict y, int64_t count) {
  const uint8_t flip = is_signed ? 128 : 0;
  for (int64_t i = 0; i < count; ++i) y[i] = float(uint8_t(x[i] ^ flip) - (zero + flip)) * scale;
}

}  // namespace

constinit const QuantizationKernels quantization_kernels = {widen_range, quantize, dequantize};

}  // namespace ortcore::cpu::ORTCORE_ISA

#include <algorithm>

#include "harness.h"
#include "kernels/quantization.h"
#include "math/integer_gemm.h"

namespace ortcore::cpu::testing {
namespace {

struct alignas(64) Line {
  uint8_t bytes[64];
};

template <typename T>
std::vector<T> random_integers(int64_t count, int low, int high) {
  std::vector<T> values;
  // A tenth of the values lie at the ends, where a sum would saturate.
  for (float x : random_floats(count)) {
    values.push_back(T(std::clamp(int(low + (x * 0.55f + 0.5f) * (high - low)), low, high)));
  }
  return values;
}

// The portable instruction sets emulate it.
bool can_use_fused_dot() {
  return active_isa() == Isa::Baseline || active_isa() == Isa::Emulated512 || has_fused_dot();
}

void check_product(int64_t rows, int64_t columns, int64_t depth, int limit, bool fused_dot) {
  describe({rows, columns, depth, limit, fused_dot});
  const int64_t stride = (depth + 3) / 4 * 4;
  const auto a = random_integers<uint8_t>(rows * stride, 0, 255);
  const auto b = random_integers<int8_t>(depth * columns, -limit, std::min(limit, 127));
  const auto a_zero = random_integers<int32_t>(rows, 0, 255);
  const auto b_zero = random_integers<int32_t>(columns, -128, 127);
  const auto scales = random_floats(columns), residual = random_floats(rows * columns);
  std::vector<Line> packed(packed_integer_bytes(depth, columns) / sizeof(Line));
  pack_integers(reinterpret_cast<const uint8_t*>(b.data()), columns, 1, 0, depth, columns,
                packed.data(), 2);
  std::vector<int32_t> row_sums, sums(rows * columns);
  for (int64_t i = 0; i < rows; ++i) {
    row_sums.push_back(integer_gemm_kernels().copy_row(a.data() + i * stride, 0, nullptr, depth));
  }
  std::vector<float> reals(rows * columns);
  std::vector<int8_t> quantized(rows * columns), direct(rows * columns);

  IntegerGemm gemm;
  gemm.rows = rows, gemm.y_stride = gemm.columns = columns, gemm.depth = depth;
  gemm.a = a.data(), gemm.a_stride = stride, gemm.row_sums = row_sums.data();
  gemm.b = packed.data(), gemm.y = sums.data();
  gemm.a_zero = {a_zero.data(), rows % 2}, gemm.b_zero = {b_zero.data(), 1};
  gemm.b_scale = {scales.data(), 1};
  // The same rows and quads, found through offsets as a convolution's are.
  std::vector<int64_t> row_offsets, quad_offsets;
  for (int64_t i = 0; i < rows; ++i) row_offsets.push_back(i * stride + 8);
  for (int64_t k = 0; k < stride; k += 4) quad_offsets.push_back(k - 8);
  IntegerGemm all[] = {gemm, gemm, gemm, gemm};
  all[1].result = IntegerResult::Float32, all[1].y = reals.data();
  all[1].residual = residual.data();
  all[2].result = IntegerResult::Int8, all[2].y = quantized.data();
  all[2].row_offsets = depth ? row_offsets.data() : nullptr;
  all[2].quad_offsets = quad_offsets.data();
  all[2].y_scale = 512, all[2].y_zero = -3;
  // This one is requantised tile by tile.
  all[3] = all[2], all[3].y = direct.data(), all[3].b_zero = {}, all[3].a_zero.step = 0;
  multiply_integers(all, 2, fused_dot);

  for (int64_t at = 0; at < rows * columns; ++at) {
    const int64_t i = at / columns, j = at % columns;
    int64_t sum = 0, plain = 0;
    for (int64_t k = 0; k < depth; ++k) {
      plain += (a[i * stride + k] - a_zero[0]) * b[k * columns + j];
      sum += (a[i * stride + k] - gemm.a_zero.at(i, 0)) * (b[k * columns + j] - b_zero[j]);
    }
    const volatile float scaled = float(sum) * scales[j];  // Never fused with what is added.
    CHECK(sums[at] == sum);
    CHECK(reals[at] == scaled + residual[at]);
    CHECK(quantized[at] == std::clamp(std::nearbyint(scaled / 512) - 3, -128.0f, 127.0f));
    CHECK(direct[at] ==
          std::clamp(std::nearbyint(float(plain) * scales[j] / 512) - 3, -128.0f, 127.0f));
  }
}

TEST(kernels, integer_products_are_exact_by_every_method) {
  for (bool fused_dot : {false, can_use_fused_dot()}) {
    for (int limit : {64, 65, 67, 128}) {
      for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 70}) {
        check_product(rows, 3, 0, limit, fused_dot);
        check_product(rows, 64, 4, limit, fused_dot);
        check_product(rows, 83, 37, limit, fused_dot);
      }
    }
  }
}

void check_depthwise(int64_t columns, int64_t taps, int limit, bool has_zero, bool fused_dot) {
  describe({columns, taps, limit, has_zero, fused_dot});
  const int64_t rows = 3, row_offsets[] = {7, 0, 2}, offsets[] = {0, 3, 1, 8, 2, 9, 4, 6, 5, 7};
  const auto x = random_integers<uint8_t>((columns + 63) / 64 * 64 + 16, 0, 255);
  const auto b = random_integers<int8_t>(taps * columns, -limit, std::min(limit, 127));
  const auto b_zero = random_integers<int32_t>(columns, -128, 127);
  std::vector<Line> packed(packed_integer_bytes(taps, columns) / sizeof(Line));
  pack_integers(reinterpret_cast<const uint8_t*>(b.data()), columns, 1, 0, taps, columns,
                packed.data(), 1);
  std::vector<int32_t> sums(rows * columns);
  std::vector<uint8_t> quantized(rows * columns);
  const int32_t a_zero = 77;
  IntegerGemm gemm;
  gemm.rows = rows, gemm.y_stride = gemm.columns = columns, gemm.depth = taps;
  gemm.a = x.data(), gemm.row_offsets = row_offsets, gemm.quad_offsets = offsets;
  gemm.b = packed.data(), gemm.y = sums.data(), gemm.a_zero = {&a_zero, 0};
  if (has_zero) gemm.b_zero = {b_zero.data(), 1};
  multiply_depthwise(gemm, 2, fused_dot);
  gemm.result = IntegerResult::UInt8, gemm.y = quantized.data(), gemm.y_scale = 256,
  gemm.y_zero = 99;
  multiply_depthwise(gemm, 2, fused_dot);

  for (int64_t at = 0; at < rows * columns; ++at) {
    const int64_t i = at / columns, j = at % columns;
    int32_t sum = 0;
    for (int64_t k = 0; k < taps; ++k) {
      sum += (x[row_offsets[i] + offsets[k] + j] - a_zero) *
             (b[k * columns + j] - gemm.b_zero.at(j, 0));
    }
    CHECK(sums[at] == sum);
    CHECK(quantized[at] == std::clamp(std::nearbyint(sum / 256.0) + 99, 0.0, 255.0));
  }
}

TEST(kernels, depthwise_sums_are_exact_by_every_method) {
  for (bool fused_dot : {false, can_use_fused_dot()}) {
    for (int64_t columns : {1, 8, 16, 21, 32, 48, 64, 83}) {
      for (int64_t taps : {1, 4, 9, 10}) {
        for (int limit : {64, 128}) {
          check_depthwise(columns, taps, limit, false, fused_dot);
          check_depthwise(columns, taps, limit, true, fused_dot);
        }
      }
    }
  }
}

TEST(kernels, an_addend_joins_a_result_that_is_already_rounded_and_saturated) {
  for (int64_t columns : {3, 16, 32, 64, 83}) {
    for (bool is_signed : {false, true}) {
      const int64_t rows = 7, low = is_signed ? -128 : 0;
      const auto a = random_integers<uint8_t>(rows * 4, 0, 255);
      const auto b = random_integers<int8_t>(4 * columns, -128, 127);
      const auto addend = random_integers<uint8_t>(rows * columns, 0, 255);
      std::vector<Line> packed(packed_integer_bytes(4, columns) / sizeof(Line));
      pack_integers(reinterpret_cast<const uint8_t*>(b.data()), columns, 1, 0, 4, columns,
                    packed.data(), 1);
      std::vector<uint8_t> plain(rows * columns), fused(rows * columns);
      IntegerGemm gemm;
      gemm.rows = rows, gemm.y_stride = gemm.columns = columns, gemm.depth = gemm.a_stride = 4;
      gemm.a = a.data(), gemm.b = packed.data(), gemm.y = plain.data();
      gemm.result = is_signed ? IntegerResult::Int8 : IntegerResult::UInt8;
      gemm.y_scale = 128, gemm.y_zero = 40;
      multiply_integers({&gemm, 1}, 1);
      gemm.y = fused.data(), gemm.addend = {addend.data(), 64, 256, 9, 20};
      multiply_integers({&gemm, 1}, 1);

      const auto value = [&](uint8_t byte) -> int { return is_signed ? int8_t(byte) : byte; };
      for (int64_t at = 0; at < rows * columns; ++at) {
        const double sum = (value(plain[at]) - 40) * 0.5 + (value(addend[at]) - 9) * 0.25;
        CHECK(value(fused[at]) == std::clamp<double>(std::nearbyint(sum) + 20, low, low + 255));
      }
    }
  }
}

TEST(kernels, quantisation_rounds_to_even_and_saturates) {
  const std::vector<float> cases = {-kInf, kInf, kNan, 1e10f, -1, 1, 3, 5, -3, 400};
  const int quantized[] = {-128, 127, -128, 127, 1, 1, 3, 3, -1, 127};
  for (int64_t count = 0; count < 140; ++count) {
    std::vector<float> x(count), back(count);
    for (int64_t i = 0; i < count; ++i) x[i] = cases[i % cases.size()];
    std::vector<uint8_t> y(count);
    quantization_kernels().quantize(x.data(), 2, 1, true, y.data(), count);
    quantization_kernels().dequantize(y.data(), true, 2, 1, back.data(), count);
    for (int64_t i = 0; i < count; ++i) CHECK(back[i] == (quantized[i % cases.size()] - 1) * 2);

    x = random_floats(count + 1);
    const auto [low, high] = std::ranges::minmax(x);
    x.insert(x.begin() + count / 2, kNan);
    const Range range = quantization_kernels().widen_range({}, x.data(), x.size());
    CHECK(range.low == std::min(low, 0.0f) && range.high == std::max(high, 0.0f));
    CHECK(range.has_nan);
  }
}

TEST(kernels, codes_are_combined_compared_and_looked_up_in_place) {
  const QuantizationKernels& kernels = quantization_kernels();
  const auto table = random_integers<uint8_t>(256, 0, 255);
  for (int64_t count = 1; count < 100; ++count) {
    const bool multiplies = count & 1, is_signed = count & 2, advances = count % 3;
    const auto a = random_integers<uint8_t>(count, 0, 255);
    const auto b = random_integers<uint8_t>(count, 0, 255);
    auto combined = a, larger = a, found = a;
    kernels.combine({multiplies, is_signed, {0.5, 0.25, 2}, {3, 100, 7}}, combined.data(), true,
                    b.data(), advances, combined.data(), count);
    kernels.keep_larger(b.data(), is_signed, larger.data(), count);
    kernels.look_up(table.data(), found.data(), found.data(), count);
    const auto value = [&](uint8_t code) -> int { return is_signed ? int8_t(code) : code; };
    for (int64_t i = 0; i < count; ++i) {
      const double p = (value(a[i]) - 3) * 0.5, q = (value(b[i * advances]) - 100) * 0.25;
      const double code = std::nearbyint((multiplies ? p * q : p + q) / 2) + 7;
      const double low = is_signed ? -128 : 0;
      CHECK(value(combined[i]) == std::clamp(code, low, low + 255));
      CHECK(value(larger[i]) == std::max(value(a[i]), value(b[i])));
      CHECK(found[i] == table[a[i]]);
    }
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

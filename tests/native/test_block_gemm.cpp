#include <algorithm>
#include <bit>

#include "harness.h"
#include "kernels/block_dot.h"
#include "math/block_gemm.h"

namespace ortcore::cpu::testing {
namespace {

struct alignas(64) Line {
  std::byte bytes[64];
};

// A matrix, both packed and as the exact numbers that it stands for.
struct Weights {
  // `extreme` makes every weight the largest, where a narrow sum would overflow first.
  Weights(const BlockLayout& layout, int64_t depth, int64_t columns, bool extreme = false) {
    const int bits = bits_of(layout.format), top = (1 << bits) - 1;
    const int64_t size = layout.block_size, blocks = (depth + size - 1) / size;
    auto scales = random_floats(columns * blocks), zeros = random_floats(columns * blocks);
    for (float& scale : scales) {
      scale = std::bit_cast<float>(std::bit_cast<uint32_t>(scale / top) &
                                   ~0u << (32 - layout.scale_bits));
    }
    for (float& zero : zeros) {
      zero = layout.zero_bits ? (zero + 1) / 2 * top : 1 << (bits - 1);
      if (layout.zero_bits == 16) zero = std::round(zero);
    }
    const auto random = random_floats(columns * blocks * size);
    std::vector<std::byte> stored(random.size() * bits / 8);
    for (size_t i = 0; i < random.size(); ++i) {
      const int q = extreme ? top : std::min(top, int((random[i] + 1) / 2 * (top + 1)));
      stored[i * bits / 8] |= std::byte(q << i * bits % 8);
      const double steps =
          layout.format == BlockFormat::Lookup4 ? layout.levels[q] : double(q) - zeros[i / size];
      if (int64_t(i) % (blocks * size) < depth) values.push_back(steps * scales[i / size]);
    }
    packed.resize((packed_block_nbytes(layout, depth, columns) + 63) / 64);
    pack_blocks(layout, depth, columns, stored.data(), scales.data(), zeros.data(),
                packed.data()->bytes, 2);
  }

  std::vector<double> values;  // One row for each column.
  std::vector<Line> packed;
};

// Each group is whole numbers, with 127 among them, times a power of two. int8 holds that exactly,
// so every method must give the same sums.
std::vector<float> activations(int64_t rows, int64_t depth, bool extreme) {
  auto a = random_floats(rows * depth);
  for (int64_t i = 0; i < rows * depth; ++i) {
    const int64_t group = i % depth / ActivationGroup::kSize, row = i / depth;
    const bool largest = extreme || i % depth % ActivationGroup::kSize == 0;
    const float whole = largest ? (row % 2 ? -127 : 127) : std::round(127 * a[i]);
    a[i] = std::ldexp(whole, -7 - (group + row) % 3);
  }
  return a;
}

void run(const BlockGemm& gemm) {
  std::vector<Line> workspace((block_workspace_nbytes(gemm, 2) + 63) / 64);
  multiply_blocks(gemm, workspace.data()->bytes, 2);
}

// Checks two matrices side by side, or as a gate, by every method that this machine has.
void check(const BlockLayout& layout, int64_t rows, int64_t depth, int64_t columns, bool is_gated,
           bool extreme = false) {
  const int64_t widths[] = {columns, is_gated ? columns : 3};
  const Weights weights[] = {{layout, depth, widths[0], extreme}, {layout, depth, widths[1]}};
  const auto a = activations(rows, depth, extreme), bias = random_floats(columns);
  const auto addend = random_floats(rows * columns);
  std::vector<double> sums[2];
  for (int m : {0, 1}) {
    sums[m].resize(rows * widths[m]);
    for (int64_t i = 0; i < rows * widths[m]; ++i) {
      for (int64_t k = 0; k < depth; ++k) {
        sums[m][i] += a[i / widths[m] * depth + k] * weights[m].values[i % widths[m] * depth + k];
      }
    }
  }
  for (int method = 0; method < 2 + has_fused_dot(); ++method) {
    describe(
        {int(layout.format), layout.block_size, layout.zero_bits, rows, depth, columns, method});
    std::vector<float> first(rows * widths[0]), second(rows * widths[1]);
    const Epilogue epilogue = {1, bias.data(), addend.data(), columns, {UnaryKind::LeakyRelu, 0.5}};
    const BlockMatrix matrices[] = {
        {weights[0].packed.data()->bytes, widths[0], first.data(), epilogue},
        {weights[1].packed.data()->bytes, widths[1], second.data()}};
    run({layout, rows, depth, a.data(), matrices, is_gated, method > 0, method > 1});
    for (int64_t i = 0; i < rows * columns; ++i) {
      const double sum = sums[0][i] + bias[i % columns] + addend[i];
      check_near(first[i], (sum < 0 ? sum / 2 : sum) * (is_gated ? sums[1][i] : 1), 2e-4);
    }
    for (size_t i = 0; i < second.size(); ++i) {
      check_near(second[i], is_gated ? 0 : sums[1][i], 2e-4);
    }
  }
}

TEST(kernels, block_matmuls_are_right_in_every_layout) {
  int variant = 0;
  for (int format = 0; format < kBlockFormats; ++format) {
    for (int64_t size : {16, 32, 128}) {
      for (int zero_bits : {0, 16, 32}) {
        BlockLayout layout = {BlockFormat(format), size, variant++ % 2 ? 16 : 32, zero_bits};
        if (layout.format == BlockFormat::Lookup4 && zero_bits) continue;
        std::ranges::copy(random_floats(16), layout.levels);
        for (int64_t rows : {1, 2, 9}) check(layout, rows, 171, 37, rows == 2);
        check(layout, 2, 64, 5, false, true);
      }
    }
  }
}

TEST(kernels, block_matmuls_are_right_at_every_edge_of_a_tile) {
  for (int64_t rows : {3, 4, 5, 6, 7, 73, 197}) check({}, rows, 40, 67, rows % 2);
  check({}, 3, 1, 1, false);
  check({}, 3, 600, 33, false);
}

TEST(kernels, a_quantised_row_does_not_depend_on_the_others) {
  const int64_t rows = 8, depth = 96, columns = 35;
  const Weights weights({}, depth, columns);
  auto a = random_floats(rows * depth);
  a[2 * depth + 40] = kNan;
  a[3 * depth + 7] = kInf;
  a[4 * depth] = 1e30f;
  std::fill_n(&a[5 * depth], depth, 0.f);
  std::fill_n(&a[6 * depth], depth, 1e-42f);
  const auto& kernels = block_dot_kernels().formats[int(BlockFormat::Int4)];
  for (int fused_dot = !kernels.without_fused_dot; fused_dot <= has_fused_dot(); ++fused_dot) {
    const auto multiply = [&](int64_t top, int64_t count) {
      std::vector<float> y(count * columns);
      const BlockMatrix matrix = {weights.packed.data()->bytes, columns, y.data()};
      run({{}, count, depth, &a[top * depth], {&matrix, 1}, false, true, bool(fused_dot)});
      return y;
    };
    const auto together = multiply(0, rows);
    for (int64_t row = 0; row < rows; ++row) {
      const auto alone = multiply(row, 1);
      for (int64_t j = 0; j < columns; ++j) {
        check_near(together[row * columns + j], alone[j], 0);
        CHECK(row == 2 || row == 3 ? std::isnan(alone[j]) : std::isfinite(alone[j]));
      }
    }
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

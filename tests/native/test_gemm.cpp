#include <algorithm>

#include "harness.h"
#include "math/gemm.h"

namespace ortcore::cpu::testing {
namespace {

enum Variant {
  kPacked = 1,
  kTransposedA = 2,
  kTransposedB = 4,
  kBias = 8,
  kAddend = 16,
  kScaledRelu = 32,
  kNotFinite = 64,
  kVariants = 128,
};

Matrix view(const std::vector<float>& data, int64_t rows, int64_t columns, bool transposed) {
  return transposed ? Matrix{data.data(), 1, rows} : Matrix{data.data(), columns, 1};
}

double exact_element(const Gemm& gemm, int64_t i, int64_t j) {
  const Epilogue& epilogue = gemm.epilogue;
  double sum = 0;
  for (int64_t k = 0; k < gemm.depth; ++k) {
    sum += double{*gemm.a.from(i, k).data} * *gemm.b.from(k, j).data;
  }
  sum *= epilogue.alpha;
  if (epilogue.bias) sum += epilogue.bias[j];
  if (epilogue.addend) sum += epilogue.addend[i * epilogue.addend_stride + j];
  return epilogue.activation.kind == UnaryKind::Relu && sum < 0 ? 0 : sum;
}

void check_product(int64_t rows, int64_t columns, int64_t depth, int variant) {
  describe({rows, columns, depth, variant});
  auto a = random_floats(rows * depth), b = random_floats(depth * columns);
  const auto bias = random_floats(columns), addend = random_floats(rows * columns);
  if (variant & kNotFinite && !a.empty() && !b.empty()) a.back() = kNan, b.front() = kInf;
  const int64_t stride = columns + 1;
  std::vector<float> c(rows * stride, 7);
  Gemm gemm = {rows,
               columns,
               depth,
               view(a, rows, depth, variant & kTransposedA),
               view(b, depth, columns, variant & kTransposedB),
               c.data(),
               stride};
  gemm.epilogue = {variant & kScaledRelu ? -0.5f : 1,
                   variant & kBias ? bias.data() : nullptr,
                   variant & kAddend ? addend.data() : nullptr,
                   columns,
                   {variant & kScaledRelu ? UnaryKind::Relu : UnaryKind::Identity}};

  if (variant & kPacked) {
    std::vector<float> packed(packed_size(depth, columns), kNan);
    pack_matrix(gemm.b, depth, columns, packed.data(), 0);
    CHECK(std::none_of(packed.begin(), packed.end(), [](float x) { return std::isnan(x); }));
    Gemm from_packed = gemm;
    from_packed.b = {packed.data()};
    multiply_packed(from_packed, 0);
  } else {
    multiply(gemm, 0);
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      check_near(c[i * stride + j], exact_element(gemm, i, j), 1e-6 + 1e-7 * depth);
    }
    CHECK(c[i * stride + columns] == 7);
  }
}

TEST(kernels, products_are_right_at_every_edge_of_a_tile) {
  int variant = 0;
  for (int64_t rows : {0, 1, 2, 3, 4, 5, 6, 7, 11, 13, 16, 25, 31, 37}) {
    for (int64_t columns : {0, 1, 3, 4, 8, 12, 16, 17, 32, 47, 48, 64, 65, 131}) {
      for (int64_t depth : {0, 1, 4, 7, 19}) {
        check_product(rows, columns, depth, variant = (variant + 37) % kVariants);
      }
    }
  }
}

TEST(kernels, products_are_right_in_every_variant) {
  for (int variant = 0; variant < kVariants; ++variant) {
    check_product(1, 150, 21, variant);
    check_product(8, 67, 17, variant);
    check_product(19, 2, 70, variant);
  }
}

TEST(kernels, products_are_right_across_cache_blocks) {
  for (int variant : {kPacked, kTransposedB, kTransposedA}) {
    check_product(7, 65, 9001, variant | kBias | kAddend | kScaledRelu);
    check_product(253, 67, 35, variant | kBias | kAddend | kScaledRelu);
    check_product(1, 1100, 130, variant | kBias | kAddend | kScaledRelu);
  }
}

// This many rows of A overflow the cache, so they are multiplied in one pass for each slice of the
// depth. Eight rows are not.
TEST(kernels, passes_over_a_deep_product_change_no_bit) {
  constexpr int64_t kRows = 131, kFewRows = 8, kColumns = 67, kDepth = 3001;
  check_product(kRows, kColumns, kDepth, kPacked | kBias | kAddend | kScaledRelu);

  const auto a = random_floats(kRows * kDepth), b = random_floats(packed_size(kDepth, kColumns));
  std::vector<float> all(kRows * kColumns), few(kFewRows * kColumns);
  multiply_packed({kRows, kColumns, kDepth, {a.data(), kDepth}, {b.data()}, all.data(), kColumns},
                  0);
  multiply_packed(
      {kFewRows, kColumns, kDepth, {a.data(), kDepth}, {b.data()}, few.data(), kColumns}, 1);
  CHECK(std::equal(few.begin(), few.end(), all.begin()));
}

TEST(kernels, each_product_of_a_batch_uses_its_own_operands) {
  constexpr int64_t kCount = 9, kRows = 14, kColumns = 70, kDepth = 33;
  const auto a = random_floats(kCount * kRows * kDepth),
             b = random_floats(kCount * kDepth * kColumns);
  std::vector<float> c(kCount * kRows * kColumns);
  const Gemm first = {kRows,    kColumns, kDepth, {a.data(), kDepth}, {b.data(), kColumns},
                      c.data(), kColumns};
  const auto locate = [](int64_t index, Gemm& gemm) {
    gemm.a.data += index * kRows * kDepth;
    gemm.b.data += index / 2 * kDepth * kColumns;
    gemm.c += index * kRows * kColumns;
  };
  multiply_batch(first, kCount, locate, 0);
  for (int64_t index = 0; index < kCount; ++index) {
    Gemm gemm = first;
    locate(index, gemm);
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      check_near(gemm.c[i], exact_element(gemm, i / kColumns, i % kColumns), 1e-5);
    }
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

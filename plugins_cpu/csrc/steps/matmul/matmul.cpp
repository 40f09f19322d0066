// MatMul and Gemm of any type, whose right operand is not packed. See also linear.cpp.
#include <algorithm>

#include "engine/arithmetic.h"
#include "engine/step.h"
#include "engine/strided.h"
#include "math/gemm.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// One operand as a stack of matrices. A vector is one row on the left, and one column on the right.
struct Stack {
  Stack(const Slot& slot, bool on_left, bool transposed) {
    const size_t rank = slot.rank();
    if (rank == 0) refuse("an operand is a scalar where at least one axis was expected");
    batch = slot.shape.first(rank - std::min<size_t>(rank, 2));
    rows = rank > 1 ? slot.shape[rank - 2] : on_left ? 1 : slot.shape[0];
    columns = rank > 1 || on_left ? slot.shape.back() : 1;
    row_stride = columns;
    if (transposed && rank > 1) std::swap(rows, columns), std::swap(row_stride, column_stride);
  }

  // Returns the offset of the matrix for position `index` of the broadcast batch.
  int64_t offset(Dimensions whole_batch, int64_t index) const {
    int64_t result = 0, stride = rows * columns;
    for (size_t back = 1; back <= batch.size(); ++back) {
      const int64_t size = batch[batch.size() - back],
                    whole = whole_batch[whole_batch.size() - back];
      if (size != 1) result += index % whole * stride;
      index /= whole;
      stride *= size;
    }
    return result;
  }

  Dimensions batch;
  int64_t rows, columns, row_stride, column_stride = 1;
};

// Inputs: A, B, and Gemm's optional C.
class MatMul : public Step {
 public:
  explicit MatMul(const Attributes& attributes)
      : transpose_a_(attributes.flag("transA")),
        transpose_b_(attributes.flag("transB")),
        is_gemm_(attributes.has("beta")),
        alpha_(attributes.real("alpha", 1)),
        beta_(attributes.real("beta", 1)) {}

  void run(Call& call) const override {
    const Slot &a = call.input(0), &b = call.input(1);
    if (is_gemm_ && b.rank() != 2) refuse("B has ", b.rank(), " axes where 2 were expected");
    const Stack left(a, true, transpose_a_), right(b, false, transpose_b_);
    if (left.columns != right.rows) {
      refuse("A has ", left.columns, " columns, but B has ", right.rows, " rows");
    }
    const Shape batch = broadcast_shapes(left.batch, right.batch);
    Shape shape = batch;
    if (a.rank() > 1) shape.push_back(left.rows);
    if (b.rank() > 1) shape.push_back(right.columns);
    Slot& y = call.output(0, a.type, shape);
    const bool has_addend = write_addend(call, y);
    if (y.size == 0) return;

    if (a.type == ElementType::Float32) {
      run_float32(a, left, b, right, batch, y, has_addend, call.threads());
    } else {
      dispatch(Types<double, int32_t, int64_t, uint32_t, uint64_t>(), a.type, [&]<typename T>(T) {
        run_plain(a.data<T>(), left, b.data<T>(), right, batch, y.data<T>(), has_addend,
                  call.threads());
      });
    }
  }

 private:
  // Fills `y` with C, broadcast but not yet scaled, unless there is nothing to add.
  bool write_addend(Call& call, Slot& y) const {
    const Slot* c = call.optional_input(2);
    if (!c) return false;
    c->require(y.type);
    if (!(broadcast_shapes(c->shape, y.shape) == y.shape)) {
      refuse("C of shape ", c->shape, " cannot be broadcast to ", y.shape);
    }
    if (beta_ == 0) return false;  // As in BLAS, C is then not read, and its NaNs do not spread.
    gather_strided(y.bytes, c->bytes, y.width(), y.shape, broadcast_strides(c->shape, y.rank()),
                   call.threads());
    return true;
  }

  void run_float32(const Slot& a, const Stack& left, const Slot& b, const Stack& right,
                   Dimensions batch, Slot& y, bool has_addend, int threads) const {
    float* c = y.data<float>();
    if (has_addend && beta_ != 1) {
      elementwise_kernels().vector_scalar(BinaryKind::Mul, c, static_cast<float>(beta_), c, y.size);
    }
    const int64_t columns = right.columns;
    Gemm first = {left.rows,
                  columns,
                  left.columns,
                  {a.data<float>(), left.row_stride, left.column_stride},
                  {b.data<float>(), right.row_stride, right.column_stride},
                  c,
                  columns,
                  {static_cast<float>(alpha_), nullptr, has_addend ? c : nullptr, columns}};
    if (product(right.batch) == 1 && !transpose_a_) {
      first.rows *= product(batch);
      return multiply(first, threads);
    }
    const auto locate = [&](int64_t index, Gemm& one) {
      one.a.data += left.offset(batch, index);
      one.b.data += right.offset(batch, index);
      one.c += index * one.rows * columns;
      if (has_addend) one.epilogue.addend = one.c;
    };
    multiply_batch(first, product(batch), locate, threads);
  }

  // Integers wrap, and are exact unless alpha or beta sends them through float64.
  template <typename T>
  void run_plain(const T* a, const Stack& left, const T* b, const Stack& right, Dimensions batch,
                 T* y, bool has_addend, int threads) const {
    constexpr int64_t kWidth = 64;
    const int64_t columns = right.columns, grain = 4096 / (left.columns * columns + 1) + 1;
    const bool unscaled = alpha_ == 1 && (!has_addend || beta_ == 1);
    parallel_for(threads, product(batch) * left.rows, grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = a + left.offset(batch, row / left.rows) + row % left.rows * left.row_stride;
        const T* matrix = b + right.offset(batch, row / left.rows);
        for (int64_t first = 0; first < columns; first += kWidth) {
          const int64_t width = std::min(kWidth, columns - first);
          T sums[kWidth] = {};
          for (int64_t k = 0; k < left.columns; ++k) {
            const T* w = matrix + k * right.row_stride + first * right.column_stride;
            for (int64_t j = 0; j < width; ++j) {
              sums[j] =
                  Plus()(sums[j], Times()(x[k * left.column_stride], w[j * right.column_stride]));
            }
          }
          T* out = y + row * columns + first;
          for (int64_t j = 0; j < width; ++j) {
            const T c = has_addend ? out[j] : T{};
            out[j] = unscaled ? Plus()(sums[j], c)
                              : convert<T>(alpha_ * sums[j] + (has_addend ? beta_ * c : 0));
          }
        }
      }
    });
  }

  bool transpose_a_, transpose_b_, is_gemm_;
  double alpha_, beta_;
};

const Registration kMatMul("MatMul", make<MatMul>);

}  // namespace
}  // namespace ortcore::cpu

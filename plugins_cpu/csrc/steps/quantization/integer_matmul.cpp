// 8-bit matmuls, whose results are int32, float32 or requantised.
#include <algorithm>

#include "engine/strided.h"
#include "parallel/parallel_for.h"
#include "steps/elementwise/activation.h"
#include "steps/quantization/integer_operands.h"

namespace ortcore::cpu {
namespace {

enum Input { kA, kAScale, kAZero, kYScale, kYZero, kResidual, kFirstB };
// These inputs follow, once for each output.
constexpr size_t kB = 0, kBScale = 1, kBZero = 2, kBias = 3, kInputsPerB = 4;

// An operand's last two axes, and its batch axes. A vector is a row or a column.
struct Stack {
  Stack(const Shape& shape, bool on_left) {
    const size_t rank = shape.size();
    if (rank == 0) refuse("an operand is a scalar where at least one axis was expected");
    batch.assign(shape.first(rank - std::min<size_t>(rank, 2)));
    rows = rank > 1 ? shape[rank - 2] : on_left ? 1 : shape[0];
    columns = rank > 1 || on_left ? shape.back() : 1;
    is_vector = rank == 1;
  }

  // Which matrix position `index` of the broadcast batch reads.
  int64_t matrix(Dimensions whole, int64_t index) const {
    int64_t result = 0, stride = 1;
    for (size_t back = 1; back <= batch.size(); ++back) {
      const int64_t size = batch[batch.size() - back], whole_size = whole[whole.size() - back];
      if (size != 1) result += index % whole_size * stride;
      index /= whole_size;
      stride *= size;
    }
    return result;
  }

  Shape batch;
  int64_t rows, columns;
  bool is_vector;
};

const Slot& broadcast_to(Call& call, const Slot& x, Dimensions x_shape, const Shape& shape) {
  if (!(broadcast_shapes(x_shape, shape) == shape)) {
    refuse("a parameter of shape ", x.shape, " cannot be broadcast to ", shape);
  }
  if (x.size == element_count(shape)) return x;
  Slot& result = call.temporary(x.type, shape);
  gather_strided(result.bytes, x.bytes, x.width(), shape, broadcast_strides(x_shape, shape.size()),
                 call.threads());
  return result;
}

// A scale or zero point as one number, or as one for each row of A or column of B in all the batch.
const Slot* parameter(Call& call, size_t index, const Stack& stack, bool on_left) {
  const Slot* given = call.optional_input(index);
  if (!given || given->size == 1) return given;
  Shape shape = stack.batch, own = given->shape;
  shape.push_back(on_left ? stack.rows : 1);
  shape.push_back(on_left ? 1 : stack.columns);
  if (on_left && own.size() == 1) own.push_back(1);
  size_t extra = 0;  // Leading axes of size 1 that the operand lacks.
  while (own.size() - extra > shape.size() && own[extra] == 1) ++extra;
  return &broadcast_to(call, *given, own.from(extra), shape);
}

// With the attribute `shapes`, which holds the depth and columns of each B, those come packed.
class IntegerMatMul : public Step {
 public:
  explicit IntegerMatMul(const Attributes& attributes)
      : to_(ElementType(attributes.integer("to"))),
        alpha_(static_cast<float>(attributes.real("alpha", 1))),
        activation_(fused_activation(attributes)),
        shapes_(attributes.integers("shapes")),
        types_(attributes.integers("types")) {
    if (shapes_.size() != 2 * types_.size()) refuse("each packed matrix needs a shape and a type");
  }

  void run(Call& call) const override {
    const Slot& a = call.input(kA);
    const Stack left(a.shape, true);
    IntegerGemm common;
    common.rows = product(left.batch) * left.rows;
    common.depth = left.columns;
    common.a_scale = per_line<float>(parameter(call, kAScale, left, true));
    common.a_zero = zero_points(call, parameter(call, kAZero, left, true), kUnsignedByte, a.type);
    common.alpha = alpha_;
    common.activation = activation_;
    set_result(common, to_, call.optional_input(kYScale), call.optional_input(kYZero));
    if (types_.empty()) return run_unpacked(call, a, left, common);

    SmallVector<IntegerGemm> gemms;
    const Slot *residual = call.optional_input(kResidual), *partial = nullptr;
    for (size_t index = 0; index < types_.size(); ++index) {
      const Stack right(Shape{shapes_[2 * index], shapes_[2 * index + 1]}, false);
      const size_t first = kFirstB + kInputsPerB * index;
      const Slot& b = call.input(first + kB);
      if (int64_t(b.nbytes()) != checked_packed_bytes(right.rows, right.columns)) {
        refuse("the packed weights do not fit ", right.rows, " x ", right.columns);
      }
      IntegerGemm gemm = with_columns(call, common, first, right, ElementType(types_[index]));
      gemm.b = b.bytes;
      Shape shape = a.shape;
      shape.back() = right.columns;
      if (!residual) {
        gemm.y = call.output(index, to_, shape).bytes;
      } else if (residual->shape == shape) {
        gemm.residual = residual->data<float>();
        gemm.y = call.output_over({residual}, index, to_, shape).bytes;
      } else {
        partial = &call.temporary(to_, shape);
        gemm.y = partial->bytes;
        gemm.activation = {};
      }
      gemms.push_back(gemm);
    }
    prepare_rows(call, a, gemms);
    multiply_integers(gemms, call.threads());
    if (partial) add_and_activate(call, *partial, *residual);
  }

 private:
  static constexpr ElementType kUnsignedByte = ElementType::UInt8, kSignedByte = ElementType::Int8;

  static IntegerGemm with_columns(Call& call, IntegerGemm gemm, size_t first, const Stack& right,
                                  ElementType type) {
    if (gemm.depth != right.rows) {
      refuse("A has ", gemm.depth, " columns, but B has ", right.rows, " rows");
    }
    gemm.y_stride = gemm.columns = right.columns;
    gemm.b_scale = per_line<float>(parameter(call, first + kBScale, right, false));
    gemm.b_zero =
        zero_points(call, parameter(call, first + kBZero, right, false), kSignedByte, type);
    const Slot* bias = call.optional_input(first + kBias);
    // As in onnxruntime, a bias of [N, 1] has one value for each of the N columns.
    const bool is_upright = bias && right.batch.empty() && bias->shape == Shape{right.columns, 1};
    if (!is_upright) bias = parameter(call, first + kBias, right, false);
    set_bias(gemm, bias);
    return gemm;
  }

  // Gives the matmuls an unsigned, padded A, with its row sums if any of them needs those.
  static void prepare_rows(Call& call, const Slot& a, std::span<IntegerGemm> gemms) {
    const int64_t rows = gemms[0].rows, depth = gemms[0].depth, stride = (depth + 3) / 4 * 4;
    const uint8_t flip = flip_to(kUnsignedByte, a.type);
    uint8_t* copy =
        flip || stride != depth ? call.scratch<uint8_t>(checked_multiply(rows, stride)) : nullptr;
    int32_t* sums = nullptr;
    if (copy || std::ranges::any_of(gemms, [](auto& p) { return p.b_zero.data; })) {
      sums = call.scratch<int32_t>(rows);
      parallel_for(call.threads(), rows, grain_for(depth), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          sums[row] = integer_gemm_kernels().copy_row(bytes_of(a) + row * depth, flip,
                                                      copy ? copy + row * stride : nullptr, depth);
        }
      });
    }
    for (IntegerGemm& gemm : gemms) {
      gemm.a = copy ? copy : bytes_of(a);
      gemm.a_stride = stride;
      gemm.row_sums = sums;
    }
  }

  void run_unpacked(Call& call, const Slot& a, const Stack& left, IntegerGemm all) const {
    const Slot& b = call.input(kFirstB + kB);
    const Stack right(b.shape, false);
    all = with_columns(call, all, kFirstB, right, b.type);
    const Shape batch = broadcast_shapes(left.batch, right.batch);
    Shape shape = batch;
    if (!left.is_vector) shape.push_back(left.rows);
    if (!right.is_vector) shape.push_back(right.columns);
    Slot& y = call.output(0, to_, shape);
    if (y.size == 0) return;
    prepare_rows(call, a, {&all, 1});

    const bool has_one_b = product(right.batch) == 1;
    const int64_t count = has_one_b ? 1 : product(batch), rows = has_one_b ? all.rows : left.rows;
    const int workers = thread_count(call.threads());
    const bool by_matrix = count >= workers;
    const int64_t nbytes = checked_packed_bytes(right.rows, right.columns);
    uint8_t* packed = call.scratch<uint8_t>(checked_multiply(nbytes, by_matrix ? workers : 1));
    const int threads = by_matrix ? 1 : call.threads();
    parallel_for(by_matrix ? call.threads() : 1, count, 1, [&](int64_t at, int64_t end, int slot) {
      for (; at < end; ++at) {
        const int64_t top = left.matrix(batch, at) * rows;
        const int64_t first = right.matrix(batch, at) * right.columns;
        pack_integers(bytes_of(b) + first * right.rows, right.columns, 1,
                      flip_to(kSignedByte, b.type), right.rows, right.columns,
                      packed + slot * nbytes, threads);
        IntegerGemm one = columns_from(all, first);
        one.rows = rows;
        one.a += top * one.a_stride;
        if (one.row_sums) one.row_sums += top;
        one.a_zero = one.a_zero.from(top);
        one.a_scale = one.a_scale.from(top);
        one.b = packed + slot * nbytes;
        one.y = y.bytes + at * rows * right.columns * y.width();
        multiply_integers({&one, 1}, threads);
      }
    });
  }

  // Handles a residual that broadcasts, which is often known only at run time.
  void add_and_activate(Call& call, const Slot& a, const Slot& b) const {
    const Shape shape = broadcast_shapes(a.shape, b.shape);
    const float* left = broadcast_to(call, a, a.shape, shape).data<float>();
    const float* right = broadcast_to(call, b, b.shape, shape).data<float>();
    Slot& y = call.output(0, to_, shape);
    elementwise_kernels().vector_vector(BinaryKind::Add, left, right, y.data<float>(), y.size);
    elementwise_kernels().unary(activation_, y.data<float>(), y.data<float>(), y.size);
  }

  ElementType to_;
  float alpha_;
  Unary activation_;
  std::vector<int64_t> shapes_, types_;
};

const Registration kIntegerMatMul("IntegerMatMul", make<IntegerMatMul>);

}  // namespace
}  // namespace ortcore::cpu

// The matmuls of DynamicQuantizeLSTM, whose weights stay 8-bit.
#pragma once

#include "steps/quantization/integer_operands.h"

namespace ortcore::cpu {

// y = x @ weights + bias, for any number of calls. Each row of x gets a scale of its own.
class IntegerProjection {
 public:
  // Packed matrices, one for each direction, with parameters by direction or also by column.
  struct Weights {
    const Slot &packed, &scale, &zero;
    ElementType type;
    int64_t directions, depth, columns;
  };

  IntegerProjection(Call& call, const Weights& w, int64_t direction, const float* bias,
                    int64_t rows, int threads)
      : threads_(threads),
        bytes_(call.scratch<uint8_t>(checked_multiply(rows, w.depth + 3))),
        scales_(call.scratch<float>(rows)),
        zeros_(call.scratch<int32_t>(rows)),
        sums_(call.scratch<int32_t>(rows)) {
    const int64_t nbytes = checked_packed_bytes(w.depth, w.columns, w.directions);
    if (int64_t(w.packed.nbytes()) != nbytes) refuse("the packed weights do not fit their shape");
    const auto own = [&]<typename T>(PerLine<T> all, const Slot& given) -> PerLine<T> {
      if (!all.data) return {};
      if (given.size == w.directions) return {all.data + direction, 0};
      if (given.size != w.directions * w.columns) refuse("a parameter has the shape ", given.shape);
      return {all.data + direction * w.columns, 1};
    };
    gemm_.rows = rows, gemm_.depth = w.depth, gemm_.y_stride = gemm_.columns = w.columns;
    gemm_.a = bytes_, gemm_.a_stride = (w.depth + 3) / 4 * 4, gemm_.row_sums = sums_;
    gemm_.a_scale = {scales_, rows > 1}, gemm_.a_zero = {zeros_, rows > 1};
    gemm_.b = bytes_of(w.packed) + nbytes / w.directions * direction;
    gemm_.b_scale = own(per_line<float>(&w.scale), w.scale);
    gemm_.b_zero = own(zero_points(call, &w.zero, ElementType::Int8, w.type), w.zero);
    if (bias) gemm_.bias = {bias, 1};
    gemm_.result = IntegerResult::Float32;
  }

  void operator()(const float* x, float* y) const {
    const QuantizationKernels& kernels = quantization_kernels();
    for (int64_t row = 0; row < gemm_.rows; ++row, x += gemm_.depth) {
      const DynamicParameters found(kernels.widen_range({}, x, gemm_.depth));
      uint8_t* quantized = bytes_ + row * gemm_.a_stride;
      kernels.quantize(x, found.scale, found.zero, false, quantized, gemm_.depth);
      scales_[row] = found.scale, zeros_[row] = found.zero;
      sums_[row] = integer_gemm_kernels().copy_row(quantized, 0, nullptr, gemm_.depth);
    }
    IntegerGemm gemm = gemm_;
    gemm.y = y;
    multiply_integers({&gemm, 1}, threads_);
  }

 private:
  IntegerGemm gemm_;
  int threads_;
  uint8_t* bytes_;
  float* scales_;
  int32_t *zeros_, *sums_;
};

}  // namespace ortcore::cpu

// The matmuls and gate functions of RNN, GRU and LSTM. Float32 uses the vector kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/step.h"
#include "math/gemm.h"
#include "parallel/parallel_for.h"
#include "steps/quantization/integer_projection.h"

namespace ortcore::cpu {

// `columns` rows of `depth` weights, or their transpose as `pack_matrix` leaves it.
template <typename T>
struct GateWeights {
  const T *matrix = nullptr, *bias = nullptr;
  int64_t columns = 0, depth = 0;
  bool is_packed = false;
};

// y = x @ transpose(weights) + bias, for one matrix and any number of calls.
template <typename T>
class Projection {
 public:
  Projection() = default;

  // Packing is worthwhile only if the matrix multiplies several rows in each of several `uses`.
  Projection(Call& call, GateWeights<T> weights, int64_t rows, int64_t uses, int threads)
      : w_(weights), rows_(rows), threads_(threads) {
    if constexpr (std::is_same_v<T, float>) {
      if (w_.is_packed || uses < 4 || (rows == 1 && uses < 32) || w_.depth == 0) return;
      float* packed = call.scratch<float>(packed_size(w_.depth, w_.columns));
      pack_matrix({w_.matrix, 1, w_.depth}, w_.depth, w_.columns, packed, call.threads());
      w_.matrix = packed, w_.is_packed = true;
    }
  }

  explicit Projection(const IntegerProjection& integer) : integer_(integer) {}

  void operator()(const T* x, T* y) {
    const int64_t columns = w_.columns, depth = w_.depth;
    if constexpr (std::is_same_v<T, float>) {
      if (integer_) return (*integer_)(x, y);
      if (w_.is_packed) return multiply_in_parts(x, y);
      multiply({rows_, columns, depth, {x, depth}, {w_.matrix, 1, depth}, y, columns, {1, w_.bias}},
               threads_);
    } else {
      for (int64_t row = 0; row < rows_; ++row) {
        for (int64_t column = 0; column < columns; ++column) {
          T sum = w_.bias ? w_.bias[column] : 0;
          for (int64_t k = 0; k < depth; ++k) {
            sum += x[row * depth + k] * w_.matrix[column * depth + k];
          }
          y[row * columns + column] = sum;
        }
      }
    }
  }

 private:
  // With few rows, the time goes into reading the weights. Were they always read in one order, a
  // matrix a little larger than the cache would evict each part just before its next use. So each
  // call starts with the part that the last one ended with.
  void multiply_in_parts(const float* x, float* y) {
    const GemmKernels& kernels = gemm_kernels();
    const int64_t columns = w_.columns, depth = w_.depth;
    int64_t width = columns;
    if (rows_ < kernels.tile_rows && thread_count(threads_) == 1) {
      const int64_t unit = kernels.panel_width * kernels.row_panels;
      const int64_t eighth_of_cache = cache_sizes().level2 / 8 / sizeof(float);
      width = unit * std::max<int64_t>(eighth_of_cache / unit / depth, 1);
    }
    const int64_t parts = (columns + width - 1) / width;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t left = (backwards_ ? parts - 1 - part : part) * width;
      multiply_packed({.rows = rows_,
                       .columns = std::min(width, columns - left),
                       .depth = depth,
                       .a = {x, depth},
                       .b = {w_.matrix + left * depth},
                       .c = y + left,
                       .c_stride = columns,
                       .epilogue = {.bias = w_.bias ? w_.bias + left : nullptr}},
                      threads_);
    }
    backwards_ = !backwards_;
  }

  std::optional<IntegerProjection> integer_;
  GateWeights<T> w_;
  int64_t rows_ = 0;
  int threads_ = 1;
  bool backwards_ = false;
};

struct GateFunction {
  // In the order of `_operators/recurrent.py`'s table.
  enum Kind {
    Sigmoid,
    Tanh,
    Relu,
    Affine,
    LeakyRelu,
    ThresholdedRelu,
    ScaledTanh,
    HardSigmoid,
    Elu,
    Softsign,
    Softplus
  };

  Kind kind;
  double alpha, beta;

  template <typename T>
  void operator()(const T* x, T* y, int64_t count) const {
    if constexpr (std::is_same_v<T, float>) {
      constexpr UnaryKind kVectorised[] = {UnaryKind::Sigmoid, UnaryKind::Tanh, UnaryKind::Relu};
      if (kind <= Relu) return elementwise_kernels().unary({kVectorised[kind]}, x, y, count);
    }
    for (int64_t i = 0; i < count; ++i) y[i] = static_cast<T>(of(x[i]));
  }

  double of(double x) const {
    switch (kind) {
      case Sigmoid:
        return 1 / (1 + std::exp(-x));
      case Tanh:
        return std::tanh(x);
      case Relu:
        return x < 0 ? 0 : x;
      case Affine:
        return alpha * x + beta;
      case LeakyRelu:
        return x < 0 ? alpha * x : x;
      case ThresholdedRelu:
        return x <= alpha ? 0 : x;
      case ScaledTanh:
        return alpha * std::tanh(beta * x);
      case HardSigmoid:
        return std::clamp(alpha * x + beta, 0.0, 1.0);
      case Elu:
        return x < 0 ? alpha * std::expm1(x) : x;
      case Softsign:
        return x / (1 + std::abs(x));
      case Softplus:
        return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
    }
    refuse("it has an unknown activation");
  }
};

}  // namespace ortcore::cpu

// The matmuls and gate functions of RNN, GRU and LSTM. Float32 uses the vector kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/step.h"
#include "math/gemm.h"
#include "steps/quantization/integer_projection.h"

namespace ortcore::cpu {

// y = x @ transpose(weights) + bias, for one matrix and any number of calls.
template <typename T>
class Projection {
 public:
  // Packing is worthwhile only if the matrix multiplies several rows in each of several `uses`.
  Projection(Call& call, const T* weights, const T* bias, int64_t columns, int64_t depth,
             int64_t rows, int64_t uses)
      : weights_(weights),
        bias_(bias),
        columns_(columns),
        depth_(depth),
        rows_(rows),
        threads_(call.threads()) {
    if constexpr (std::is_same_v<T, float>) {
      if (uses < 4 || (rows == 1 && uses < 32) || columns == 0 || depth == 0) return;
      packed_ = call.scratch<float>(packed_size(depth, columns));
      pack_matrix({weights, 1, depth}, depth, columns, packed_, threads_);
    }
  }

  explicit Projection(const IntegerProjection& integer) : integer_(integer) {}

  void operator()(const T* x, T* y) const {
    if constexpr (std::is_same_v<T, float>) {
      if (integer_) return (*integer_)(x, y);
      Gemm gemm{rows_, columns_, depth_, {x, depth_}, {weights_, 1, depth_}, y, columns_};
      gemm.epilogue.bias = bias_;
      if (!packed_) return multiply(gemm, threads_);
      gemm.b = {packed_};
      multiply_packed(gemm, threads_);
    } else {
      for (int64_t row = 0; row < rows_; ++row) {
        for (int64_t column = 0; column < columns_; ++column) {
          T sum = bias_ ? bias_[column] : 0;
          for (int64_t k = 0; k < depth_; ++k)
            sum += x[row * depth_ + k] * weights_[column * depth_ + k];
          y[row * columns_ + column] = sum;
        }
      }
    }
  }

 private:
  std::optional<IntegerProjection> integer_;
  const T *weights_ = nullptr, *bias_ = nullptr;
  float* packed_ = nullptr;
  int64_t columns_ = 0, depth_ = 0, rows_ = 0;
  int threads_ = 1;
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

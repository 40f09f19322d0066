// MoE and QMoE: each token goes through the few experts that its router scores highest.
#include <algorithm>
#include <cmath>

#include "engine/elementwise.h"
#include "engine/step.h"
#include "kernels/elementwise.h"
#include "parallel/parallel_for.h"
#include "steps/experts/layer.h"
#include "steps/experts/routing.h"

namespace ortcore::cpu {
namespace {

// What comes between an expert's layers: activation(gate), times `up` if the expert has that.
class ExpertActivation {
 public:
  explicit ExpertActivation(const Attributes& attributes)
      : kind_(Kind(attributes.choice(
            "activation_type", {"identity", "relu", "relu2", "silu", "gelu", "swiglu", "geglu"}))),
        alpha_(static_cast<float>(attributes.real("activation_alpha", 1))),
        beta_(static_cast<float>(attributes.real("activation_beta", 0))),
        limit_(static_cast<float>(attributes.real("swiglu_limit", INFINITY))),
        limits_result_(attributes.flag("swiglu_limit_after_activation")) {}

  bool needs_up() const { return kind_ == Kind::SwiGlu || kind_ == Kind::GeGlu; }

  // Leaves the result in `gate`, and may change `up`, which may be null.
  void apply(float* gate, float* up, int64_t count) const {
    using enum UnaryKind;
    const ElementwiseKernels& kernels = elementwise_kernels();
    const auto to_gate = [&](Unary function) { kernels.unary(function, gate, gate, count); };
    if (kind_ == Kind::Relu || kind_ == Kind::SquaredRelu) to_gate({Relu});
    if (kind_ == Kind::SquaredRelu) to_gate({Square});
    if (kind_ == Kind::Silu) to_gate({Swish});
    if (kind_ == Kind::Gelu || kind_ == Kind::GeGlu) to_gate({GeluTanh});
    if (kind_ == Kind::SwiGlu) {
      const Unary limit = {Clip, -INFINITY, limit_}, swish = {Swish, alpha_};
      to_gate(limits_result_ ? swish : limit);
      to_gate(limits_result_ ? limit : swish);
      kernels.unary({Clip, -limit_, limit_}, up, up, count);
      kernels.vector_scalar(BinaryKind::Add, up, beta_, up, count);
    }
    if (up) kernels.vector_vector(BinaryKind::Mul, gate, up, gate, count);
  }

 private:
  enum class Kind { Identity, Relu, SquaredRelu, Silu, Gelu, SwiGlu, GeGlu } kind_;
  float alpha_, beta_, limit_;
  bool limits_result_;
};

// Inputs: x, the router's logits, optional routing weights, and then the weights and the optional
// bias of FC1, FC2 and the optional FC3.
//
// The experts run one after another, each on all of its tokens and with every thread. So only the
// routed experts' weights are read, once each, and a sum does not depend on the number of threads.
class Mixture final : public Step {
 public:
  explicit Mixture(const Attributes& attributes)
      : k_(attributes.integer("k", 1)),
        normalizes_(attributes.flag("normalize_routing_weights")),
        activation_(attributes),
        packed_{PackedExperts::of(attributes, 1), PackedExperts::of(attributes, 2),
                PackedExperts::of(attributes, 3)} {
    const int64_t fusion = activation_.needs_up() ? attributes.integer("swiglu_fusion", 0) : 0;
    if (fusion < 0 || fusion > 2) refuse("swiglu_fusion is ", fusion, ", not 0, 1 or 2");
    fusion_ = Fusion(fusion);
  }

  void run(Call& call) const override {
    const Slot &x = call.input(0), &logits = call.input(1), *weights = call.optional_input(2);
    if (x.rank() == 0) refuse("the input has no axes");
    const ExpertLayer first(call, 1, packed_[0]), down(call, 2, packed_[1]);
    std::optional<ExpertLayer> up;
    if (call.has_input(7)) up.emplace(call, 3, packed_[2]);
    const bool is_fused = fusion_ != Fusion::None;
    if (activation_.needs_up() && is_fused == up.has_value()) {
      refuse("a gated activation takes either FC3, or a swiglu_fusion of 1 or 2");
    }
    const int64_t experts = first.experts(), width = x.shape.back(), inner = down.inputs();
    first.require(experts, is_fused ? 2 * inner : inner, width);
    down.require(experts, width, inner);
    if (up) up->require(experts, inner, width);
    const Shape routed = {x.size / width, experts};
    if (!(logits.shape == routed) || (weights && !(weights->shape == routed))) {
      refuse("router_probs and router_weights must be ", routed);
    }
    if (k_ < 1 || k_ > experts) refuse("k is ", k_, ", but must be from 1 to ", experts);

    const int threads = call.threads();
    const Routing routing(call, logits, weights, k_, normalizes_);
    int64_t most_rows = 0, workspace_nbytes = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
      const int64_t rows = routing.of(expert).size();
      if (rows == 0) continue;
      most_rows = std::max(most_rows, rows);
      workspace_nbytes = std::max({workspace_nbytes, first.workspace_nbytes(rows, threads),
                                   down.workspace_nbytes(rows, threads),
                                   up ? up->workspace_nbytes(rows, threads) : 0});
    }
    const auto rows_of = [&](int64_t size) {
      return call.temporary(ElementType::Float32, Shape{most_rows, size}).data<float>();
    };
    std::byte* const workspace = call.scratch<std::byte>(workspace_nbytes);
    float *const tokens = rows_of(width), *const hidden = rows_of(inner);
    float* const projected = rows_of(is_fused ? 2 * inner : up ? inner : 0);
    const float* const from = x.data<float>();
    float* const y = call.output(0, x.type, x.shape).data<float>();
    std::fill_n(y, x.size, 0);

    for (int64_t expert = 0; expert < experts; ++expert) {
      const std::span<const Assignment> assigned = routing.of(expert);
      const int64_t rows = assigned.size();
      if (rows == 0) continue;
      const auto for_each_row = [&](int64_t size, const auto& function) {
        parallel_for(threads, rows, kCheapGrain / size + 1, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) function(row);
        });
      };
      call.poll();
      for_each_row(width, [&](int64_t row) {
        std::copy_n(from + assigned[row].token * width, width, tokens + row * width);
      });
      first.multiply(expert, tokens, rows, is_fused ? projected : hidden, workspace, threads);
      if (up) up->multiply(expert, tokens, rows, projected, workspace, threads);
      for_each_row(inner, [&](int64_t row) {
        float *gate = hidden + row * inner, *linear = up ? projected + row * inner : nullptr;
        if (is_fused) linear = split(projected + 2 * row * inner, inner, gate);
        activation_.apply(gate, linear, inner);
      });
      down.multiply(expert, hidden, rows, tokens, workspace, threads);
      for_each_row(width, [&](int64_t row) {
        const auto [token, weight] = assigned[row];
        float *result = tokens + row * width, *sum = y + token * width;
        elementwise_kernels().vector_scalar(BinaryKind::Mul, result, weight, result, width);
        elementwise_kernels().vector_vector(BinaryKind::Add, sum, result, sum, width);
      });
    }
  }

 private:
  // How FC1's outputs hold both the gate and `up`. The numbers are those of `swiglu_fusion`.
  enum class Fusion { None, Interleaved, Concatenated };

  // Copies the gate out of a row of FC1's outputs. Returns where in that row it has left `up`.
  float* split(float* row, int64_t inner, float* gate) const {
    if (fusion_ == Fusion::Concatenated) {
      std::copy_n(row, inner, gate);
      return row + inner;
    }
    for (int64_t i = 0; i < inner; ++i) gate[i] = row[2 * i];
    for (int64_t i = 0; i < inner; ++i) row[i] = row[2 * i + 1];
    return row;
  }

  int64_t k_;
  bool normalizes_;
  Fusion fusion_;
  ExpertActivation activation_;
  std::optional<PackedExperts> packed_[3];
};

const Registration kMixture("MoE", make<Mixture>);

}  // namespace
}  // namespace ortcore::cpu

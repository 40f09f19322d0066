// GatedRMSNorm: RMS normalisation of each head, times the activation of a gate.
#include "engine/elementwise.h"
#include "engine/step.h"
#include "kernels/elementwise.h"
#include "kernels/normalization.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Inputs: X, the scale, whose length is that of a head, and the gate.
class GatedRMSNorm final : public Step {
 public:
  explicit GatedRMSNorm(const Attributes& attributes)
      : epsilon_(static_cast<float>(attributes.real("epsilon", 1e-5))) {
    if (attributes.has("activation") &&
        attributes.choice("activation", {"sigmoid", "silu", "swish"}) == 0) {
      activation_.kind = UnaryKind::Sigmoid;
    }
  }

  void run(Call& call) const override {
    const Slot &x = call.input(0), &scale = call.input(1), &gate = call.input(2);
    const int64_t width = scale.size;
    if (x.rank() == 0 || scale.rank() != 1 || width == 0 || x.shape.back() % width) {
      refuse("a scale of shape ", scale.shape, " does not divide the last axis of ", x.shape);
    }
    if (!(gate.shape == x.shape)) {
      refuse("the gate has the shape ", gate.shape, ", but X has ", x.shape);
    }
    const float *from = x.data<float>(), *gates = gate.data<float>(), *scales = scale.data<float>();
    float* const y = call.output_over({&x}, 0, x.type, x.shape).data<float>();
    float* const scratch = call.scratch<float>(thread_count(call.threads()) * width);
    const auto normalize = [&](int64_t begin, int64_t end, int slot) {
      float* factors = scratch + slot * width;
      for (int64_t at = begin * width; at < end * width; at += width) {
        elementwise_kernels().unary(activation_, gates + at, factors, width);
        normalization_kernels().normalize_row(from + at, scales, nullptr, y + at, width, epsilon_,
                                              false);
        elementwise_kernels().vector_vector(BinaryKind::Mul, y + at, factors, y + at, width);
      }
    };
    parallel_for(call.threads(), x.size / width, kCostlyGrain / width + 1, normalize);
  }

 private:
  float epsilon_;
  Unary activation_ = {UnaryKind::Swish};
};

const Registration kGatedRMSNorm("GatedRMSNorm", make<GatedRMSNorm>);

}  // namespace
}  // namespace ortcore::cpu

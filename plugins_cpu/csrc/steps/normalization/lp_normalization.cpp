// LpNormalization along any axis. Norms are summed in double, so no float32 square can overflow.
#include <cmath>
#include <numeric>

#include "engine/elementwise.h"
#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// Always inlined, so that the loops are vectorised where `stride` is the constant 1.
template <int kPower, typename T>
[[gnu::always_inline]] inline void normalize(const T* x, T* y, int64_t count, int64_t stride) {
  constexpr int kChains = 8;
  const auto term = [](double value) { return kPower == 1 ? std::abs(value) : value * value; };
  double sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int chain = 0; chain < kChains; ++chain) sums[chain] += term(x[(i + chain) * stride]);
  }
  for (; i < count; ++i) sums[0] += term(x[i * stride]);
  const double total = std::accumulate(sums, sums + kChains, 0.0);
  const double norm = total == 0 ? 1 : kPower == 1 ? total : std::sqrt(total), inverse = 1 / norm;
  for (i = 0; i < count; ++i) {
    y[i * stride] = T(std::is_same_v<T, float> ? x[i * stride] * inverse : x[i * stride] / norm);
  }
}

class LpNormalization final : public Step {
 public:
  explicit LpNormalization(const Attributes& attributes)
      : axis_(attributes.integer("axis")), power_(attributes.integer("p")) {
    if (power_ != 1 && power_ != 2) refuse("p is ", power_, ", but must be 1 or 2");
  }

  void run(Call& call) const override {
    dispatch(kFloats, call.input(0).type,
             [&]<typename T>(T) { power_ == 1 ? run_as<1, T>(call) : run_as<2, T>(call); });
  }

 private:
  template <int kPower, typename T>
  void run_as(Call& call) const {
    const Slot& x = call.input(0);
    const size_t axis = checked_axis(axis_, x.rank());
    const T* from = x.data<T>();
    T* to = call.output_over({&x}, 0, x.type, x.shape).data<T>();
    if (x.size == 0) return;
    const int64_t count = x.shape[axis], inner = product(x.shape.from(axis + 1));
    const auto run_lines = [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        if (inner == 1) {
          normalize<kPower>(from + line * count, to + line * count, count, 1);
        } else {
          const int64_t at = line / inner * count * inner + line % inner;
          normalize<kPower>(from + at, to + at, count, inner);
        }
      }
    };
    parallel_for(call.threads(), x.size / count, kCheapGrain / count + 1, run_lines);
  }

  int64_t axis_, power_;
};

const Registration kLpNormalization("LpNormalization", make<LpNormalization>);

}  // namespace
}  // namespace ortcore::cpu

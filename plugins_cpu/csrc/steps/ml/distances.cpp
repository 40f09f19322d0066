// CDist: the distance from each row of the first input to each column of the second.
#include <algorithm>
#include <cmath>

#include "engine/step.h"
#include "kernels/elementwise.h"
#include "kernels/pairwise.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kBlockRows = 32, kBlockPoints = 512;

class CDist final : public Step {
 public:
  explicit CDist(const Attributes& attributes)
      : takes_root_(attributes.choice("metric", {"sqeuclidean", "euclidean"})) {}

  void run(Call& call) const override {
    const Slot &x = call.input(0), &points = call.input(1);
    if (x.rank() != 2 || points.rank() != 2 || x.shape[1] != points.shape[0]) {
      refuse("it takes matrices of [M, N] and [K, N]");
    }
    const int64_t rows = x.shape[0], features = x.shape[1], count = points.shape[1];
    Slot& y = call.output(0, x.type, Shape{rows, count});
    if (y.size == 0) return;
    const int64_t across = (count - 1) / kBlockPoints + 1, down = (rows - 1) / kBlockRows + 1;
    const int64_t grain = 256 / (std::min(rows, kBlockRows) * features + 1) + 1;
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      parallel_for(call.threads(), across * down, grain, [&](int64_t begin, int64_t end) {
        for (int64_t block = begin; block < end; ++block) {
          const int64_t row = block % down * kBlockRows, first = block / down * kBlockPoints;
          measure(Pairs<T>{x.data<T>() + row * features, points.data<T>() + first,
                           y.data<T>() + row * count + first, std::min(kBlockRows, rows - row),
                           features, std::min(kBlockPoints, count - first), count});
        }
      });
    });
  }

 private:
  void measure(const Pairs<float>& pairs) const {
    pairwise_kernels().float_distances(pairs);
    for (int64_t row = 0; takes_root_ && row < pairs.rows; ++row) {
      float* y = pairs.y + row * pairs.stride;
      elementwise_kernels().unary({UnaryKind::Sqrt}, y, y, pairs.count);
    }
  }

  void measure(const Pairs<double>& pairs) const {
    pairwise_kernels().double_distances(pairs);
    for (int64_t row = 0; takes_root_ && row < pairs.rows; ++row) {
      for (double& y : std::span(pairs.y + row * pairs.stride, pairs.count)) y = std::sqrt(y);
    }
  }

  bool takes_root_;
};

const Registration kCDist("CDist", make<CDist>);

}  // namespace
}  // namespace ortcore::cpu

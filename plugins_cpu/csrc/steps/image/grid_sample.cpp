// GridSample of floats, over any number of axes.
#include <algorithm>
#include <cmath>

#include "engine/step.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kBlockTaps = 8192;  // Computed per block, and reused for every channel.

template <typename T>
struct Tap {
  int64_t pixel;
  T weight;
};

class GridSample final : public Step {
 public:
  explicit GridSample(const Attributes& attributes)
      : mode_(Mode(attributes.choice("mode", {"nearest", "linear", "cubic"}))),
        padding_(Padding(attributes.choice("padding_mode", {"zeros", "border", "reflection"}))),
        align_corners_(attributes.flag("align_corners")) {}

  void run(Call& call) const override {
    const Slot &given = call.input_in_any_layout(0), &grid = call.input(1);
    const size_t rank = given.rank();
    if (rank < 3 || grid.rank() != rank || grid.shape[0] != given.shape[0] ||
        grid.shape.back() != int64_t(rank) - 2) {
      refuse("an input of [N, C, r sizes] takes a grid of [N, r sizes, r]");
    }
    Shape shape(given.shape.first(2));
    shape.append(grid.shape.between(1, rank - 1));
    int64_t taps = 1;
    for (int64_t size : given.shape.from(2)) {
      taps = checked_multiply(taps, int64_t{1} << int(mode_));
      if (size == 0) taps = 0;
    }
    // Reordering pays if there are whole vectors of channels, and most pixels are read.
    const bool is_dense = double(product(shape.from(2))) * taps > product(given.shape.from(2));
    const Slot& x = call.input(0, shape[1] >= 8 && is_dense ? Layout::ChannelsLast : given.layout);
    Slot& y = call.output(0, x.type, shape, x.layout);
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      if (x.size == 0) std::fill_n(y.data<T>(), y.size, T{});
      if (x.size && y.size) sample<T>(call, x, grid.data<T>(), taps, y);
    });
  }

 private:
  enum class Mode { Nearest, Linear, Cubic };
  enum class Padding { Zeros, Border, Reflection };

  template <typename T>
  void sample(Call& call, const Slot& x, const T* grid, int64_t most_taps, Slot& y) const {
    const Dimensions sizes = x.shape.from(2);
    const int64_t channels = x.shape[1], plane = product(sizes), points = product(y.shape.from(2));
    const int64_t block = std::clamp<int64_t>(kBlockTaps / most_taps, 1, 1024);
    const int64_t blocks = (points + block - 1) / block, workers = thread_count(call.threads());
    Tap<T>* all_taps = call.scratch<Tap<T>>(checked_multiply(block * most_taps, workers));
    int64_t* all_counts = call.scratch<int64_t>(block * workers);
    const T* images = x.data<T>();
    T* results = y.data<T>();
    parallel_for(call.threads(), x.shape[0] * blocks, 1, [&](int64_t begin, int64_t end, int slot) {
      Tap<T>* taps = all_taps + slot * block * most_taps;
      int64_t* counts = all_counts + slot * block;
      for (int64_t task = begin; task < end; ++task) {
        const int64_t item = task / blocks, first = task % blocks * block;
        const int64_t count = std::min(block, points - first);
        const T* image = images + item * channels * plane;
        const T* places = grid + (item * points + first) * sizes.size();
        T* result = results + item * channels * points;
        for (int64_t i = 0; i < count; ++i) {
          counts[i] = find_taps(places + i * sizes.size(), sizes, taps + i * most_taps);
        }
        if (x.layout == Layout::ChannelsLast) {
          for (int64_t i = 0; i < count; ++i) {
            T* __restrict to = result + (first + i) * channels;
            std::fill_n(to, channels, T{});
            for (const auto [pixel, weight] : std::span(taps + i * most_taps, counts[i])) {
              for (int64_t c = 0; c < channels; ++c) to[c] += weight * image[pixel * channels + c];
            }
          }
          continue;
        }
        for (int64_t c = 0; c < channels; ++c, image += plane) {
          for (int64_t i = 0; i < count; ++i) {
            T sum = 0;
            for (const auto [pixel, weight] : std::span(taps + i * most_taps, counts[i])) {
              sum += weight * image[pixel];
            }
            result[c * points + first + i] = sum;
          }
        }
      }
    });
  }

  // Lists the pixels inside the image that one point reads, and returns their number.
  template <typename T>
  int64_t find_taps(const T* place, Dimensions sizes, Tap<T>* taps) const {
    taps[0] = {0, 1};
    int64_t count = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      Tap<T> along[4];
      const int64_t size = sizes[axis];
      const int found = find_along(place[sizes.size() - 1 - axis], size, along);
      for (int64_t i = count; i-- > 0;) {
        const Tap<T> outer = taps[i];
        for (int j = 0; j < found; ++j) {
          taps[i * found + j] = {outer.pixel * size + along[j].pixel,
                                 outer.weight * along[j].weight};
        }
      }
      count *= found;
    }
    return count;
  }

  template <typename T>
  int find_along(T coordinate, int64_t size, Tap<T>* taps) const {
    constexpr T kFar = 0x1p40;  // Outside any image, yet safe to turn into an index.
    const T unit = coordinate + 1;
    T point = align_corners_ ? unit / 2 * T(size - 1) : (unit * T(size) - 1) / 2;
    // A cubic's taps are padded one by one; for the others, padding the point is the same.
    if (mode_ != Mode::Cubic) point = padded(point, size);
    point = point > -kFar ? std::min(point, kFar) : -kFar;
    const int64_t below = int64_t(point) - (T(int64_t(point)) > point);
    const T fraction = point - T(below);
    int count = 0;
    const auto add = [&](int64_t pixel, T weight) {
      if (pixel >= 0 && pixel < size) taps[count++] = {pixel, weight};
    };
    if (mode_ == Mode::Nearest) {
      add(int64_t(std::nearbyint(point)), 1);
    } else if (mode_ == Mode::Linear) {
      add(below, 1 - fraction);
      add(below + 1, fraction);
    } else {
      constexpr T kA = -0.75;
      for (int shift = -1; shift <= 2; ++shift) {
        const T d = std::abs(fraction - shift);
        add(int64_t(padded(double(below + shift), size)), shift == 0 || shift == 1
                                                              ? ((kA + 2) * d - kA - 3) * d * d + 1
                                                              : (((d - 5) * d + 8) * d - 4) * kA);
      }
    }
    return count;
  }

  template <typename T>
  T padded(T point, int64_t size) const {
    if (padding_ == Padding::Zeros) return point;
    if (padding_ == Padding::Reflection) {
      const T start = align_corners_ ? 0 : -0.5, span = size - align_corners_;
      const T folded = span ? std::fmod(std::abs(point - start), 2 * span) : 0;
      point = start + std::min(folded, 2 * span - folded);
    }
    return std::clamp(point, T{}, T(size - 1));
  }

  Mode mode_;
  Padding padding_;
  bool align_corners_;
};

const Registration kGridSample("GridSample", make<GridSample>);

}  // namespace
}  // namespace ortcore::cpu

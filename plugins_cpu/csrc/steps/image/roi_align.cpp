// RoiAlign, channels-last. A cell's samples are merged along each axis, so a pixel is read once.
#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/step.h"
#include "parallel/parallel_for.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kMostSamples = 1 << 16;  // Along one side of a cell.

// What one cell reads along one axis.
template <typename T>
struct Reach {
  // The sum, the minimum and the maximum of the weights that the samples give a pixel.
  struct Tap {
    int64_t pixel;
    T total, least, most;
  };

  void add(int64_t pixel, T weight) {
    // Sample positions are monotonic, so a pixel that was already seen is among the last.
    for (size_t back = 1; back <= std::min<size_t>(taps.size(), 3); ++back) {
      if (Tap& tap = taps[taps.size() - back]; tap.pixel == pixel) {
        tap = {pixel, tap.total + weight, std::min(tap.least, weight), std::max(tap.most, weight)};
        return;
      }
    }
    taps.push_back({pixel, weight, weight, weight});
  }

  std::vector<Tap> taps;
  int64_t samples = 0;
  bool leaves_image = false;
};

class RoiAlign final : public Step {
 public:
  explicit RoiAlign(const Attributes& attributes)
      : takes_maximum_(attributes.choice("mode", {"avg", "max"})),
        centred_(attributes.choice("coordinate_transformation_mode",
                                   {"output_half_pixel", "half_pixel"})),
        height_(attributes.integer("output_height")),
        width_(attributes.integer("output_width")),
        samples_(attributes.integer("sampling_ratio")),
        scale_(attributes.real("spatial_scale")) {
    if (samples_ < 0) refuse("sampling_ratio is ", samples_, ", but must be 0 or more");
  }

  void run(Call& call) const override {
    const Slot &rois = call.input(1), &batches = call.input(2);
    if (call.input_in_any_layout(0).rank() != 4 || !(rois.shape == Shape{batches.size, 4})) {
      refuse("it takes [N, C, H, W], regions of [R, 4], and R batch indices");
    }
    const Slot& x = call.input(0, Layout::ChannelsLast);
    const int64_t* images = batches.data<int64_t>();
    for (const int64_t image : std::span(images, batches.size)) {
      if (image < 0 || image >= x.shape[0]) {
        refuse("batch index ", image, " is out of range for ", x.shape[0], " images");
      }
    }
    Slot& y = call.output(0, x.type, Shape{batches.size, x.shape[1], height_, width_}, x.layout);
    if (y.size == 0) return;
    dispatch(kFloats, x.type, [&]<typename T>(T) {
      const T *pixels = x.data<T>(), *boxes = rois.data<T>();
      T* results = y.data<T>();
      parallel_for(call.threads(), batches.size, 1, [&](int64_t begin, int64_t end) {
        std::vector<Reach<T>> rows(height_), columns(width_);
        for (int64_t n = begin; n < end; ++n) {
          divide(boxes[4 * n + 1], boxes[4 * n + 3], x.shape[2], rows);
          divide(boxes[4 * n], boxes[4 * n + 2], x.shape[3], columns);
          const T* image = pixels + images[n] * product(x.shape.from(1));
          T* to = results + n * product(y.shape.from(1));
          for (int64_t cell = 0; cell < height_ * width_; ++cell, to += x.shape[1]) {
            if (cell % 64 == 0) check_stop();
            pool(image, x.shape, rows[cell / width_], columns[cell % width_], to);
          }
        }
      });
    });
  }

 private:
  template <typename T>
  void divide(T first, T last, int64_t size, std::vector<Reach<T>>& cells) const {
    const T shift = centred_ ? 0.5 : 0, start = first * T(scale_) - shift;
    const T length = last * T(scale_) - shift - start;
    const T step = (centred_ ? length : std::max<T>(length, 1)) / T(cells.size());
    const T wanted = samples_ > 0 ? T(samples_) : std::max<T>(std::ceil(step), 0);
    if (!(wanted <= kMostSamples)) {
      refuse("a cell needs ", double(wanted), " samples on a side, where ", kMostSamples,
             " is the most");
    }
    for (size_t n = 0; n < cells.size(); ++n) {
      if (n % 64 == 63) check_stop();
      Reach<T>& cell = cells[n];
      cell.taps.clear();
      cell.samples = int64_t(wanted);
      cell.leaves_image = false;
      for (int64_t i = 0; i < cell.samples; ++i) {
        const T point = start + T(n) * step + (T(i) + T(0.5)) * step / wanted;
        if (size == 0 || !(point >= -1 && point <= T(size))) {
          cell.leaves_image = true;
          continue;
        }
        const int64_t below = std::min(int64_t(std::max<T>(point, 0)), size - 1);
        const T fraction = below < size - 1 ? std::max<T>(point, 0) - T(below) : 0;
        cell.add(below, 1 - fraction);
        cell.add(std::min(below + 1, size - 1), fraction);
      }
    }
  }

  // ONNX takes the largest of the weighted corners, not of the interpolated values.
  template <typename T>
  void pool(const T* image, const Shape& shape, const Reach<T>& rows, const Reach<T>& columns,
            T* __restrict y) const {
    const int64_t channels = shape[1], samples = rows.samples * columns.samples;
    const bool has_zero = !takes_maximum_ || !samples || rows.leaves_image || columns.leaves_image;
    std::fill_n(y, channels, has_zero ? 0 : -std::numeric_limits<T>::infinity());
    for (const auto& row : rows.taps) {
      for (const auto& column : columns.taps) {
        const T* x = image + (row.pixel * shape[3] + column.pixel) * channels;
        if (!takes_maximum_) {
          const T weight = row.total * column.total / T(samples);
          for (int64_t c = 0; c < channels; ++c) y[c] += weight * x[c];
          continue;
        }
        const T least = row.least * column.least, most = row.most * column.most;
        for (int64_t c = 0; c < channels; ++c) {
          const T value = std::max(x[c] * most, x[c] * least);
          y[c] = value > y[c] || value != value ? value : y[c];
        }
      }
    }
  }

  bool takes_maximum_, centred_;
  int64_t height_, width_, samples_;
  double scale_;
};

const Registration kRoiAlign("RoiAlign", make<RoiAlign>);

}  // namespace
}  // namespace ortcore::cpu

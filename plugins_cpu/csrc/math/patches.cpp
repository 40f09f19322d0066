#include "math/patches.h"

#include <algorithm>
#include <numeric>

namespace ortcore::cpu {
namespace {

constexpr int64_t kMostChannelsToJoin = 32;

std::vector<PhaseAxis> phases_along(const WindowAxis& axis) {
  const int64_t common = std::gcd(axis.stride, axis.dilation), period = axis.stride / common;
  std::vector<PhaseAxis> phases(std::min(axis.stride, axis.output));
  for (int64_t first = 0; first < std::ssize(phases); ++first) {
    const int64_t outputs = divide_rounding_up(axis.output - first, axis.stride);
    phases[first] = {{axis.input, outputs, 0, 1, axis.dilation / common}, first, axis.stride};
  }
  // Later taps read earlier inputs, so each phase runs through its own backwards.
  for (int64_t tap = axis.kernel - 1; tap >= 0; --tap) {
    const int64_t reach = tap * axis.dilation - axis.before;
    const int64_t first = (reach % axis.stride + axis.stride) % axis.stride;
    if (first >= std::ssize(phases)) continue;
    PhaseAxis& phase = phases[first];
    if (phase.window.kernel++ > 0) continue;
    phase.window.before = (reach - first) / axis.stride;
    phase.first_tap = tap;
    phase.tap_step = -period;
  }
  return phases;
}

}  // namespace

std::vector<Phase> phases_of(const Convolution& convolution) {
  const Volume& axes = convolution.axes;
  if (!convolution.filters.transposed) return {Phase{{{axes[0]}, {axes[1]}, {axes[2]}}}};
  const auto heights = phases_along(axes[1]), widths = phases_along(axes[2]);
  std::vector<Phase> phases;
  for (const PhaseAxis& depth : phases_along(axes[0])) {
    for (const PhaseAxis& height : heights) {
      for (const PhaseAxis& width : widths) phases.push_back({depth, height, width});
    }
  }
  return phases;
}

Patches::Patches(const Convolution& convolution, int64_t capacity)
    : convolution_(convolution), capacity_(capacity) {
  const FilterShape& filters = convolution.filters;
  const WindowAxis& last = convolution.axes[2];
  channels_ = filters.groups * filters.inputs;
  joined_ = filters.groups == 1 && !filters.transposed && last.dilation == 1 && last.kernel > 1 &&
            channels_ <= kMostChannelsToJoin;
  run_length_ = filters.inputs * (joined_ ? last.kernel : 1);
  const int64_t runs = filters.taps / (joined_ ? last.kernel : 1);
  sources_.reset(new const float*[runs * capacity]);
  run_starts_.reset(new int64_t[runs]);
  targets_.reset(new int64_t[capacity]);
  zeros_.resize(std::max(run_length_, channels_));
  if (joined_) copies_.reset(new float[runs * capacity * run_length_]);
}

IndirectGemm Patches::gather(const Phase& phase, int64_t first) {
  const auto& [depth, height, width] = phase;
  const WindowAxis &d = depth.window, &h = height.window, &w = width.window;
  const Volume& whole = convolution_.axes;
  const FilterShape& filters = convolution_.filters;
  const int64_t pixels = convolution_.batch * d.output * h.output * w.output;
  const int64_t rows = std::clamp<int64_t>(pixels - first, 0, capacity_);
  const int64_t runs_per_line = joined_ ? 1 : w.kernel;

  int64_t runs = 0;
  for (int64_t i = 0; i < d.kernel; ++i) {
    for (int64_t j = 0; j < h.kernel; ++j) {
      const int64_t line = (depth.first_tap + i * depth.tap_step) * whole[1].kernel +
                           height.first_tap + j * height.tap_step;
      for (int64_t k = 0; k < runs_per_line; ++k) {
        const int64_t tap = line * whole[2].kernel + width.first_tap + k * width.tap_step;
        run_starts_[runs++] = tap * filters.inputs;
      }
    }
  }

  next_copy_ = copies_.get();
  const int64_t outputs = filters.groups * filters.outputs;
  for (int64_t row = 0, count; row < rows; row += count) {
    const int64_t x = (first + row) % w.output, line = (first + row) / w.output;
    const int64_t y = line % h.output, z = line / h.output % d.output;
    const int64_t image = line / h.output / d.output;
    count = std::min(rows - row, w.output - x);

    int64_t target = image * whole[0].output + depth.first_output + z * depth.output_step;
    target = target * whole[1].output + height.first_output + y * height.output_step;
    target = target * whole[2].output + width.first_output + x * width.output_step;
    const int64_t step = width.output_step * outputs;
    int64_t* targets = targets_.get() + row;
    for (int64_t i = 0, at = target * outputs; i < count; ++i, at += step) targets[i] = at;

    const float** sources = sources_.get() + row;
    for (int64_t i = 0; i < d.kernel; ++i) {
      for (int64_t j = 0; j < h.kernel; ++j, sources += runs_per_line * rows) {
        const int64_t from_z = d.source(z, i), from_y = h.source(y, j);
        const float* source = nullptr;
        if (from_z >= 0 && from_z < d.input && from_y >= 0 && from_y < h.input) {
          const int64_t index = (image * d.input + from_z) * h.input + from_y;
          source = convolution_.x + index * w.input * channels_;
        }
        gather_line(w, source, x, count, sources, rows);
      }
    }
  }
  return {.rows = rows,
          .runs = runs,
          .run_length = run_length_,
          .sources = sources_.get(),
          .run_starts = run_starts_.get(),
          .targets = targets_.get()};
}

// `line` is null if it is all padding.
void Patches::gather_line(const WindowAxis& axis, const float* line, int64_t first, int64_t count,
                          const float** sources, int64_t rows) {
  const int64_t channels = channels_, span = joined_ ? axis.kernel : 1;
  for (int64_t tap = 0; tap < axis.kernel; tap += span) {
    const float** run = sources + tap * rows;
    const int64_t start = axis.source(first, tap), stride = axis.stride;
    const Interval inside =
        line ? steps_within(start, stride, count, axis.input - span + 1) : Interval{0, 0};
    const int64_t step = stride * channels;
    for (int64_t i = inside.begin, at = start * channels + i * step; i < inside.end; ++i) {
      run[i] = line + at;
      at += step;
    }
    for (const Interval outside : {Interval{0, inside.begin}, Interval{inside.end, count}}) {
      for (int64_t i = outside.begin; i < outside.end; ++i) {
        run[i] = zeros_.data();
        const Interval taps = joined_ && line ? axis.taps(first + i) : Interval{0, 0};
        if (taps.size() == 0) continue;
        std::fill_n(next_copy_, run_length_, 0.f);
        std::copy_n(line + axis.source(first + i, taps.begin) * channels, taps.size() * channels,
                    next_copy_ + taps.begin * channels);
        run[i] = next_copy_;
        next_copy_ += run_length_;
      }
    }
  }
}

}  // namespace ortcore::cpu

// A 3 x 3 convolution as one matmul for each position of a transformed tile.
#include "kernels/winograd.h"

#include <algorithm>
#include <vector>

#include "math/panels.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float), kLine = 64 / kFloat;
constexpr int64_t kTallestBlock = 72;
constexpr int64_t kSize = kWinogradOutputs, kSide = kWinogradInputs;
// Fetching a weight from memory takes as long as using it this many times.
constexpr int64_t kRowsPerFetch = 20;

class Winograd {
 public:
  Winograd(const Convolution& convolution, int threads)
      : convolution_(convolution),
        panels_(convolution.filters),
        filters_(winograd_filters(convolution.filters, convolution.weights)),
        inputs_(convolution.filters.inputs),
        outputs_(convolution.filters.outputs),
        padded_outputs_(panels_.padded),
        down_(divide_rounding_up(convolution.axes[1].output, kSize)),
        across_(divide_rounding_up(convolution.axes[2].output, kSize)),
        tiles_(convolution.batch * down_ * across_),
        threads_(threads) {
    // A block's transformed values should stay in the level 2 cache. Filters that do not stay there
    // are fetched again for each block, which then has to be tall enough to pay for that.
    const int64_t rows = convolution_kernels().tile_rows, level2 = cache_sizes().level2 / kFloat;
    const int64_t least =
        kWinogradPositions * inputs_ * padded_outputs_ > 4 * level2 ? 9 * rows : 2 * rows;
    const int64_t fitting =
        round_up(level2 / 2 / kWinogradPositions / (inputs_ + padded_outputs_), 2 * rows);
    const int64_t blocks = divide_rounding_up(tiles_, std::clamp(fitting, least, kTallestBlock));
    height_ = std::min(tiles_, round_up(divide_rounding_up(tiles_, blocks), rows));
    blocks_ = divide_rounding_up(tiles_, height_);
    shares_blocks_ = blocks_ < 2 * thread_count(threads);
    // An odd number of cache lines apart, the positions fall in different sets of the cache.
    input_stride_ = (divide_rounding_up(height_ * inputs_, kLine) | 1) * kLine;
    output_stride_ = (divide_rounding_up(height_ * padded_outputs_, kLine) | 1) * kLine;
  }

  int64_t scratch_size() const {
    return block_size() * (shares_blocks_ ? 1 : thread_count(threads_)) + inputs_;
  }

  void run() {
    zeros_ = convolution_.scratch + scratch_size() - inputs_;
    std::fill_n(zeros_, inputs_, 0.f);
    const int outer = shares_blocks_ ? 1 : threads_, inner = shares_blocks_ ? threads_ : 1;
    parallel_for(outer, blocks_, 1, [&](int64_t begin, int64_t end, int slot) {
      for (int64_t block = begin; block < end; ++block) {
        run_block(block * height_, convolution_.scratch + slot * block_size(), inner);
      }
    });
  }

 private:
  struct Place {
    int64_t image, top, left;
  };

  int64_t block_size() const { return kWinogradPositions * (input_stride_ + output_stride_); }

  Place place_of(int64_t tile) const {
    return {tile / across_ / down_, tile / across_ % down_ * kSize, tile % across_ * kSize};
  }

  void run_block(int64_t first, float* inputs, int threads) const {
    const int64_t count = std::min(height_, tiles_ - first);
    float* gemms = inputs + kWinogradPositions * input_stride_;
    parallel_for(threads, count, 2, [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) {
        winograd_kernels().input(pixels_of(first + t).data(), inputs_, inputs + t * inputs_,
                                 input_stride_);
      }
    });
    const float* sources[kTallestBlock];
    int64_t targets[kTallestBlock];
    for (int64_t t = 0; t < count; ++t) {
      sources[t] = inputs + t * inputs_;
      targets[t] = t * padded_outputs_;
    }
    const int64_t start = 0;
    const IndirectGemm gemm = {.rows = count,
                               .runs = 1,
                               .run_length = inputs_,
                               .sources = sources,
                               .run_starts = &start,
                               .targets = targets};
    parallel_for(threads, kWinogradPositions, 1, [&](int64_t begin, int64_t end) {
      for (int64_t position = begin; position < end; ++position) {
        multiply(gemm, position, gemms + position * output_stride_);
      }
    });
    parallel_for(threads, count, 2, [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) write_tile(first + t, gemms + targets[t]);
    });
  }

  std::array<const float*, kWinogradPositions> pixels_of(int64_t tile) const {
    const WindowAxis &h = convolution_.axes[1], &w = convolution_.axes[2];
    const auto [image, top, left] = place_of(tile);
    std::array<const float*, kWinogradPositions> pixels;
    auto next = pixels.begin();
    for (int64_t y = top - h.before; y < top - h.before + kSide; ++y) {
      for (int64_t x = left - w.before; x < left - w.before + kSide; ++x) {
        const bool inside = y >= 0 && y < h.input && x >= 0 && x < w.input;
        *next++ =
            inside ? convolution_.x + ((image * h.input + y) * w.input + x) * inputs_ : zeros_;
      }
    }
    return pixels;
  }

  void multiply(IndirectGemm gemm, int64_t position, float* gemms) const {
    gemm.source_offset = position * input_stride_;
    ZeroSearch search;
    if (are_finite(convolution_.filters, convolution_.weights)) gemm.zero_search = &search;
    for (int64_t panel = 0; panel < panels_.count; ++panel) {
      const int64_t left = panels_.left(panel);
      gemm.columns = panels_.padded_columns(panel);
      gemm.b = filters_ + (position * padded_outputs_ + left) * inputs_;
      gemm.y = gemms + left;
      gemm.upcoming = reinterpret_cast<uintptr_t>(gemm.b + gemm.columns * inputs_);
      gemm.upcoming_bytes = gemm.columns * inputs_ * kFloat;
      panels_.multiply(gemm);
    }
  }

  void write_tile(int64_t tile, const float* transformed) const {
    const int64_t height = convolution_.axes[1].output, width = convolution_.axes[2].output;
    const auto [image, top, left] = place_of(tile);
    const int64_t at = ((image * height + top) * width + left) * outputs_;
    WinogradOutput output = {transformed,
                             output_stride_,
                             outputs_,
                             std::min(kSize, height - top),
                             std::min(kSize, width - left),
                             convolution_.y + at,
                             width * outputs_,
                             convolution_.bias,
                             convolution_.addend ? convolution_.addend + at : nullptr,
                             convolution_.activation};
    if (winograd_kernels().output(output)) return;
    // The transforms add and subtract pixels, which turns an infinity into NaN, and can overflow.
    // Only the non-finite sums are recomputed, so that no other output depends on those pixels.
    const std::vector<float> sums = direct_sums(tile);
    output.direct_sums = sums.data();
    winograd_kernels().output(output);
  }

  std::vector<float> direct_sums(int64_t tile) const {
    constexpr int64_t kPixels = kSize * kSize, kTaps = 9;
    const auto pixels = pixels_of(tile);
    const float* sources[kTaps * kPixels];
    int64_t run_starts[kTaps], targets[kPixels];
    for (int64_t i = 0; i < kPixels; ++i) targets[i] = i * outputs_;
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      run_starts[tap] = tap * inputs_;
      for (int64_t i = 0; i < kPixels; ++i) {
        sources[tap * kPixels + i] = pixels[(i / kSize + tap / 3) * kSide + i % kSize + tap % 3];
      }
    }
    std::vector<float> sums(kPixels * outputs_);
    for (int64_t panel = 0; panel < panels_.count; ++panel) {
      const int64_t left = panels_.left(panel);
      panels_.multiply({.rows = kPixels,
                        .columns = panels_.columns(panel),
                        .runs = kTaps,
                        .run_length = inputs_,
                        .sources = sources,
                        .b = convolution_.weights + left * kTaps * inputs_,
                        .run_starts = run_starts,
                        .targets = targets,
                        .y = sums.data() + left});
    }
    return sums;
  }

  const Convolution& convolution_;
  Panels panels_;
  const float* filters_;
  int64_t inputs_, outputs_, padded_outputs_, down_, across_, tiles_;
  int threads_;
  float* zeros_ = nullptr;  // A pixel of padding.
  bool shares_blocks_;      // Whether threads share each block, because there are too few.
  int64_t height_, blocks_, input_stride_, output_stride_;
};

}  // namespace

// The batch is left out of the choice, so that an image gives the same result alone as in a batch.
bool uses_winograd(const Convolution& convolution) {
  if (!winograd_filters(convolution.filters, convolution.weights)) return false;
  const int64_t height = convolution.axes[1].output, width = convolution.axes[2].output;
  const int64_t tiles = divide_rounding_up(height, kSize) * divide_rounding_up(width, kSize);
  return kWinogradPositions * std::max(tiles, kRowsPerFetch) < 9 * height * width;
}

int64_t scratch_size(const Convolution& convolution, int threads) {
  return uses_winograd(convolution) ? Winograd(convolution, threads).scratch_size() : 0;
}

void convolve_winograd(const Convolution& convolution, int threads) {
  Winograd(convolution, threads).run();
}

}  // namespace ortcore::cpu

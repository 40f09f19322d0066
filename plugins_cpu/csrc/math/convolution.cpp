#include "math/convolution.h"

#include <algorithm>
#include <optional>

#include "math/panels.h"
#include "math/patches.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float);
// The fewest multiply-adds that are worth giving to a thread: a microsecond or two.
constexpr int64_t kTaskWork = 1 << 16;

// A task is one panel of filters over one block of a phase's pixels. Panels vary fastest, so that
// a block's input stays in cache while the filters stream past it.
class Schedule {
 public:
  Schedule(const Convolution& convolution, int threads)
      : convolution_(convolution), cut_(convolution.filters), phases_(phases_of(convolution)) {
    const FilterShape& filters = convolution.filters;
    depth_ = filters.taps * filters.inputs;
    finite_ = are_finite(filters, convolution.weights);
    panels_ = filters.groups * cut_.count;
    int64_t pixels = convolution.batch;
    for (const PhaseAxis& axis : phases_[0]) pixels *= axis.window.output;

    const int64_t tile = convolution_kernels().tile_rows, level2 = cache_sizes().level2;
    filters_stay_ = filters.groups * cut_.padded * depth_ * kFloat <= level2 / 2;
    // Filters that are fetched again for each block need a taller block to amortise that. Windows
    // overlap, so a pixel brings in fewer new inputs than it reads.
    int64_t fresh = filters.inputs;
    for (const PhaseAxis& axis : phases_[0]) {
      fresh *= std::max<int64_t>(std::min(axis.window.kernel, axis.window.stride), 1);
    }
    const int64_t workers = thread_count(threads);
    // A pixel with few inputs is soon done, so a block needs more of them to amortise its tables.
    const int64_t tall = std::min(cache_sizes().level1 / 2 / kFloat / fresh, pixels / 4 / workers);
    int64_t limit = std::clamp(tall, 8 * tile, 32 * tile);
    if (!filters_stay_) limit = std::clamp(level2 / 2 / kFloat / fresh, 10 * tile, 40 * tile);
    int64_t blocks = divide_rounding_up(pixels, limit);
    if (panels_ < 2 * workers && blocks < workers) {
      blocks = std::min(workers, divide_rounding_up(pixels, 2 * tile));
    } else if (filters_stay_ && blocks > workers) {
      blocks = round_up(blocks, workers);
    }
    // A small image has few blocks, which must be equal or some threads would wait for the others.
    const int64_t unit = workers > 1 && blocks < 16 * workers ? 1 : tile;
    height_ = std::min(pixels, round_up(divide_rounding_up(pixels, blocks), unit));
    const bool is_pointwise = std::ranges::all_of(convolution.axes, [](const WindowAxis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.input == axis.output;
    });
    alike_ = is_pointwise ? pixels / height_ : 0;
    count_ = divide_rounding_up(pixels, height_) * std::ssize(phases_) * panels_;
  }

  void run(int threads) const {
    const int64_t width = cut_.columns(0);
    int64_t grain = divide_rounding_up(kTaskWork / (height_ + 4) / width + 1, depth_);
    if (filters_stay_ && count_ >= 8 * panels_ * thread_count(threads)) {
      grain = round_up(grain, panels_);
    }
    std::vector<std::optional<Worker>> workers(thread_count(threads));
    parallel_for(threads, count_, grain, [&](int64_t begin, int64_t end, int slot) {
      if (!workers[slot]) workers[slot].emplace(convolution_, height_);
      for (int64_t task = begin; task < end; ++task) compute(task, *workers[slot]);
    });
  }

 private:
  struct alignas(64) Worker {
    Worker(const Convolution& convolution, int64_t height) : patches(convolution, height) {}

    Patches patches;
    int64_t block = -1;  // The block that the tables of `gemm` describe.
    IndirectGemm gemm;
    ZeroSearch zero_search;
  };

  void compute(int64_t task, Worker& worker) const {
    const FilterShape& filters = convolution_.filters;
    const int64_t block = task / panels_, panel = task % panels_;
    const bool is_alike = worker.block >= 0 && std::max(worker.block, block) < alike_;
    if (worker.block != block && !is_alike) {
      const int64_t phases = std::ssize(phases_);
      worker.gemm = worker.patches.gather(phases_[block % phases], block / phases * height_);
      worker.block = block;
    }
    IndirectGemm& gemm = worker.gemm;
    if (gemm.rows == 0) return;
    const int64_t group = panel / cut_.count, left = cut_.left(panel % cut_.count);
    const int64_t channel = group * filters.outputs + left;
    const int64_t shift = (block - worker.block) * height_;  // In pixels.
    const int64_t target_offset = shift * filters.groups * filters.outputs + channel;
    gemm.columns = cut_.columns(panel % cut_.count);
    gemm.source_offset = (shift * filters.groups + group) * filters.inputs;
    gemm.b = convolution_.weights + (group * cut_.padded + left) * depth_;
    gemm.y = convolution_.y + target_offset;
    gemm.bias = convolution_.bias ? convolution_.bias + channel : nullptr;
    gemm.addend = convolution_.addend ? convolution_.addend + target_offset : nullptr;
    gemm.activation = convolution_.activation;
    gemm.zero_search = finite_ ? &worker.zero_search : nullptr;
    choose_prefetch(gemm, panel, block, channel);
    cut_.multiply(gemm);
  }

  // The next panel; or, if all of them stay in cache, this one's share of the next block's input or
  // output, whichever is larger.
  void choose_prefetch(IndirectGemm& gemm, int64_t panel, int64_t block, int64_t column) const {
    const FilterShape& filters = convolution_.filters;
    if (!filters_stay_ || block == 0) {
      const int64_t size = cut_.padded_columns(panel % cut_.count) * depth_;
      const float* next = panel + 1 < panels_ ? gemm.b + size : convolution_.weights;
      gemm.upcoming = reinterpret_cast<uintptr_t>(next);
      gemm.upcoming_bytes = size * kFloat;
    } else if (gemm.runs > 0) {
      const int64_t step = std::min<int64_t>(phases_[0][2].window.stride, 2);
      const float* end =
          gemm.sources[gemm.runs * gemm.rows - 1] + gemm.source_offset + gemm.run_length;
      int64_t per_pixel = step * filters.inputs;
      if (filters.outputs > per_pixel && !filters.transposed) {
        end = gemm.y - column + gemm.targets[gemm.rows - 1] + filters.groups * filters.outputs;
        per_pixel = filters.outputs;
      }
      // Panels differ in width, and so in how long they have to fetch their share.
      const int64_t nbytes = gemm.rows * per_pixel * kFloat;
      gemm.upcoming = reinterpret_cast<uintptr_t>(end) + nbytes * column / filters.outputs;
      gemm.upcoming_bytes = nbytes * gemm.columns / filters.outputs;
    }
  }

  const Convolution& convolution_;
  Panels cut_;
  std::vector<Phase> phases_;  // The first has the most pixels.
  bool filters_stay_;          // Whether the filters fit in the level 2 cache.
  bool finite_;
  int64_t depth_, panels_, height_, count_;
  // How many blocks can use one another's tables with an offset, as a 1 x 1 convolution's can.
  int64_t alike_;
};

}  // namespace

void convolve(const Convolution& convolution, int threads) {
  if (convolution.filters.is_depthwise()) return convolve_depthwise(convolution, threads);
  if (uses_winograd(convolution)) return convolve_winograd(convolution, threads);
  Schedule(convolution, threads).run(threads);
}

}  // namespace ortcore::cpu

#include "math/gemm.h"

#include <algorithm>
#include <bit>

#include "kernels/packing.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float);
// The fewest multiply-adds that are worth giving to a thread: a microsecond or two.
constexpr int64_t kTaskWork = 1 << 16;
// The size of the block of a non-constant B that is packed at once, on the stack.
constexpr int64_t kScratchFloats = 8192;
// With no more rows or columns than this, packing or padding B costs more than it saves.
constexpr int64_t kThin = 3;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Returns the part size that splits `total` evenly, in multiples of `unit`, into parts of at most
// about `limit`.
int64_t even_part(int64_t total, int64_t limit, int64_t unit) {
  if (total <= limit) return std::max<int64_t>(total, 1);
  return divide_up(divide_up(total, divide_up(total, limit)), unit) * unit;
}

Gemm part_of(Gemm gemm, int64_t top, int64_t rows, int64_t left, int64_t columns) {
  gemm.rows = std::min(rows, gemm.rows - top);
  gemm.columns = std::min(columns, gemm.columns - left);
  gemm.a = gemm.a.from(top, 0);
  gemm.c += top * gemm.c_stride + left;
  Epilogue& epilogue = gemm.epilogue;
  if (epilogue.bias) epilogue.bias += left;
  if (epilogue.addend) epilogue.addend += top * epilogue.addend_stride + left;
  return gemm;
}

// The part of the depth that starts at `k`. Unless it is the first, it adds to the parts before.
Gemm depth_slice(Gemm gemm, int64_t k, int64_t depth) {
  Epilogue& epilogue = gemm.epilogue;
  if (k > 0) epilogue = {epilogue.alpha, nullptr, gemm.c, gemm.c_stride, epilogue.activation};
  if (k + depth < gemm.depth) epilogue.activation = {};
  gemm.depth = std::min(depth, gemm.depth - k);
  gemm.a = gemm.a.from(0, k);
  return gemm;
}

// Calls compute(slice, k) on successive slices of the depth.
template <typename Compute>
void for_each_depth_slice(const Gemm& gemm, int64_t slice_depth, Compute compute) {
  int64_t k = 0;
  do {
    Gemm slice = depth_slice(gemm, k, slice_depth);
    compute(slice, k);
    k += slice_depth;
  } while (k < gemm.depth);
}

// How many rows of A may be kept in the level 2 cache.
int64_t tallest_block(int64_t depth) {
  const int64_t tile_rows = gemm_kernels().tile_rows;
  const int64_t fitting = cache_sizes().level2 / 2 / kFloat / std::max<int64_t>(depth, 1);
  // Fewer rows would not pay for fetching B, and more would spread C over too many pages.
  return std::clamp(fitting, 8 * tile_rows, 40 * tile_rows);
}

// A task is one block of rows by one strip of columns. Strips vary fastest, so a block of A stays
// in the level 2 cache while B streams past it.
//
// Strassen's algorithm would save an eighth of the multiplications, but it mixes rows, so a NaN in
// one item of a batch would reach another.
struct Tasks {
  Tasks(const Gemm& gemm, int64_t strip_width, int64_t count, int threads)
      : width(strip_width), strips(divide_up(gemm.columns, width)) {
    const int64_t tile_rows = gemm_kernels().tile_rows;
    const int64_t depth = std::max<int64_t>(gemm.depth, 1);
    int64_t limit = tallest_block(depth);
    // A matmul with few columns is split by rows, so that each thread has a few tasks.
    if (const int workers = thread_count(threads); workers > 1 && count * strips < 4 * workers) {
      const int64_t wanted = divide_up(4 * workers, count * strips);
      limit = std::clamp(divide_up(gemm.rows, wanted), 2 * tile_rows, limit);
    }
    height = even_part(gemm.rows, limit, tile_rows);
    per_gemm = divide_up(gemm.rows, height) * strips;
    // Reading B costs as much as several rows of arithmetic.
    grain = divide_up(divide_up(kTaskWork, depth), (height + 4) * std::min(width, gemm.columns));
  }

  int64_t top(int64_t task) const { return task / strips * height; }
  int64_t left(int64_t task) const { return task % strips * width; }

  int64_t width, strips, height, per_gemm, grain;
};

// Whether to finish each slice of the depth over all of C before starting the next. Blocks of A can
// then be taller, so B is fetched less often, but C is read and written again in every pass.
bool suits_passes(const Gemm& gemm, int64_t slice_depth, int threads) {
  // Only the first block waits for main memory, so with many blocks there is nothing to gain.
  if (slice_depth >= gemm.depth || gemm.rows > 3 * tallest_block(slice_depth)) return false;
  const auto b_traffic = [&](int64_t depth) {
    const Gemm pass = depth_slice(gemm, 0, depth);
    return divide_up(gemm.rows, Tasks(pass, gemm_kernels().panel_width, 1, threads).height) *
           gemm.depth;
  };
  const int64_t c_traffic = 2 * gemm.rows * (divide_up(gemm.depth, slice_depth) - 1);
  return b_traffic(slice_depth) + c_traffic < b_traffic(gemm.depth);
}

bool suits_dots(const Gemm& gemm) {
  return gemm.a.column_stride == 1 && gemm.b.row_stride == 1 && gemm.depth >= 16 &&
         std::min(gemm.rows, gemm.columns) <= kThin;
}

// Computes at most one panel's columns, from a B of any strides.
void multiply_strip(const Gemm& strip) {
  const GemmKernels& kernels = gemm_kernels();
  const int64_t width = kernels.panel_width;
  if (strip.b.column_stride == 1 && strip.columns == width && strip.rows <= 2 * kernels.tile_rows) {
    return kernels.multiply_panel(strip, nullptr, 0);
  }
  alignas(64) float panel[kScratchFloats];
  const int64_t slice_depth = even_part(strip.depth, kScratchFloats / width, 16);
  for_each_depth_slice(strip, slice_depth, [&](Gemm& slice, int64_t k) {
    packing_kernels().pack(strip.b.from(k, 0), slice.depth, slice.columns, panel);
    slice.b = {panel, width};
    kernels.multiply_panel(slice, nullptr, 0);
  });
}

// Returns how many weights of a packed B take the space of one float.
int64_t density(const Gemm& gemm) { return gemm.is_bfloat16 ? 2 : 1; }

// Returns how many panels make one task of a matmul with a single row: as many as the kernel reads
// at once, or fewer if that balances the threads better.
int64_t panels_per_task(int64_t panels, int threads) {
  const int64_t most = gemm_kernels().row_panels, workers = thread_count(threads);
  const auto busiest = [&](int64_t size) {
    return divide_up(divide_up(panels, size), workers) * size;
  };
  return most > 2 && 16 * busiest(most - 1) < 15 * busiest(most) ? most - 1 : most;
}

// Computes at most one panel's columns, from a bfloat16 B.
void multiply_bfloat16_strip(const Gemm& strip, const float* next_panel) {
  const GemmKernels& kernels = gemm_kernels();
  const int64_t width = kernels.panel_width;
  alignas(64) float panel[kScratchFloats];
  const int64_t slice_depth = even_part(strip.depth, kScratchFloats / width, 16);
  for_each_depth_slice(strip, slice_depth, [&](Gemm& slice, int64_t k) {
    kernels.widen_panel(strip.b.from(k, 0).data, slice.depth, panel);
    slice.b = {panel, width};
    const int64_t next_k = k + slice.depth;
    kernels.multiply_panel(slice, next_k < strip.depth ? strip.b.from(next_k, 0).data : next_panel,
                           slice_depth * strip.b.row_stride * kFloat);
  });
}

// Only the first row fetches B from memory; the others find it in the cache.
void multiply_packed_rows(const Gemm& gemm, int threads) {
  const GemmKernels& kernels = gemm_kernels();
  const int64_t panels = divide_up(gemm.columns, kernels.panel_width);
  const int64_t width = kernels.panel_width * panels_per_task(panels, threads);
  const int64_t grain = width * divide_up(kTaskWork / 4 / width, gemm.depth + 1);
  parallel_for(threads, gemm.columns, grain, [&](int64_t left, int64_t right) {
    for (; left < right; left += width) {
      for (int64_t row = 0; row < gemm.rows; ++row) {
        Gemm part = part_of(gemm, row, 1, left, width);
        part.b.data += left / density(gemm) * gemm.depth;
        kernels.multiply_row(part);
      }
    }
  });
}

}  // namespace

int64_t packed_size(int64_t depth, int64_t columns) {
  const int64_t width = gemm_kernels().panel_width;
  return divide_up(columns, width) * width * depth;
}

void pack_matrix(Matrix b, int64_t depth, int64_t columns, float* packed, int threads) {
  if (depth == 0) return;
  const PackingKernels& kernels = packing_kernels();
  const int64_t grain = 128 * divide_up(kTaskWork / 128, depth);
  parallel_for(threads, columns, grain, [&](int64_t left, int64_t right) {
    kernels.pack(b.from(0, left), depth, right - left, packed + left * depth);
  });
}

void pack_bfloat16_matrix(Matrix b, int64_t depth, int64_t columns, float* packed, int threads) {
  constexpr int64_t kStrip = 128, kSlice = kScratchFloats / kStrip;
  const PackingKernels& kernels = packing_kernels();
  const int64_t width = kernels.panel_width, half = width / 2;
  const auto pack_block = [&](int64_t left, int64_t top) {
    const int64_t count = std::min(kStrip, columns - left), rows = std::min(kSlice, depth - top);
    alignas(64) float wide[kScratchFloats];
    kernels.pack(b.from(top, left), rows, count, wide);
    for (int64_t column = 0; column < count; column += width) {
      const float* from = wide + column * rows;
      float* to = packed + (left + column) / 2 * depth + top * half;
      for (int64_t k = 0; k < rows; ++k, from += width, to += half) {
        for (int64_t j = 0; j < half; ++j) {
          to[j] = std::bit_cast<float>(std::bit_cast<uint32_t>(from[j]) >> 16 |
                                       (std::bit_cast<uint32_t>(from[half + j]) & 0xffff0000u));
        }
      }
    }
  };
  parallel_for(threads, columns, kStrip, [&](int64_t begin, int64_t end) {
    for (int64_t left = begin; left < end; left += kStrip) {
      for (int64_t top = 0; top < depth; top += kSlice) pack_block(left, top);
    }
  });
}

void multiply_packed(const Gemm& gemm, int threads) {
  multiply_packed(std::span(&gemm, 1), threads);
}

void multiply_packed(std::span<const Gemm> gemms, int threads) {
  const GemmKernels& kernels = gemm_kernels();
  const int64_t width = kernels.panel_width;
  const auto padded_columns = [=](const Gemm& p) { return divide_up(p.columns, width) * width; };
  Gemm whole = gemms.front();
  whole.columns = 0;
  for (const Gemm& gemm : gemms) whole.columns += padded_columns(gemm);
  if (whole.rows == 0 || whole.columns == 0) return;
  if (whole.rows <= (whole.is_bfloat16 ? kThin : 1)) {
    for (const Gemm& gemm : gemms) multiply_packed_rows(gemm, threads);
    return;
  }

  const auto strip_at = [&](int64_t top, int64_t rows, int64_t left) {
    const Gemm* gemm = gemms.data();
    while (left >= gemm->columns) left -= padded_columns(*gemm++);
    Gemm strip = part_of(*gemm, top, rows, left, width);
    strip.b = {gemm->b.data + left / density(strip) * strip.depth, width / density(strip)};
    return strip;
  };
  // A slice of a panel, and the next one being prefetched, share the level 2 cache with A.
  const int64_t slice_depth = even_part(whole.depth, cache_sizes().level2 / 8 / kFloat / width, 16);
  Gemm pass = whole;
  if (!whole.is_bfloat16 && suits_passes(whole, slice_depth, threads)) pass.depth = slice_depth;
  const Tasks tasks(pass, width, 1, threads);
  const int64_t share = divide_up(tasks.per_gemm, thread_count(threads));

  const auto compute = [&](int64_t task, int64_t first) {
    Gemm strip = strip_at(tasks.top(task), tasks.height, tasks.left(task));
    strip.b = strip.b.from(first, 0);
    strip = depth_slice(strip, first, pass.depth);
    // A thread that has done its share of one pass will probably start on that share of the next.
    const bool wraps = (task + 1) % share == 0 && first + pass.depth < whole.depth;
    const Matrix next = strip_at(0, 0, tasks.left(wraps ? task + 1 - share : task + 1)).b;
    const float* next_panel = next.from(wraps ? first + pass.depth : first, 0).data;
    if (strip.is_bfloat16) return multiply_bfloat16_strip(strip, next_panel);
    for_each_depth_slice(strip, slice_depth, [&](Gemm& slice, int64_t k) {
      slice.b = strip.b.from(k, 0);
      const int64_t next_k = k + slice.depth;
      kernels.multiply_panel(slice,
                             next_k < strip.depth ? strip.b.from(next_k, 0).data : next_panel,
                             slice_depth * width * kFloat);
    });
  };
  int64_t first = 0;
  do {
    parallel_for(threads, tasks.per_gemm, tasks.grain, [&](int64_t task, int64_t end) {
      for (; task < end; ++task) compute(task, first);
    });
    first += pass.depth;
  } while (first < whole.depth);
}

void multiply(const Gemm& gemm, int threads) {
  multiply_batch(gemm, 1, [](int64_t, Gemm&) {}, threads);
}

void multiply_batch(const Gemm& first, int64_t count,
                    const std::function<void(int64_t, Gemm&)>& locate, int threads) {
  if (count == 0 || first.rows == 0 || first.columns == 0) return;
  const GemmKernels& kernels = gemm_kernels();
  const auto compute = suits_dots(first) ? kernels.multiply_by_dots : multiply_strip;
  const Tasks tasks(first, kernels.panel_width, count, threads);

  parallel_for(threads, count * tasks.per_gemm, tasks.grain, [&](int64_t begin, int64_t end) {
    Gemm gemm;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t task = index % tasks.per_gemm, left = tasks.left(task);
      if (index == begin || task == 0) locate(index / tasks.per_gemm, gemm = first);
      Gemm strip = part_of(gemm, tasks.top(task), tasks.height, left, tasks.width);
      strip.b = gemm.b.from(0, left);
      compute(strip);
    }
  });
}

}  // namespace ortcore::cpu

#include "math/block_gemm.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/block_dot.h"
#include "parallel/parallel_for.h"
#include "parallel/prefetch.h"

namespace ortcore::cpu {
namespace {

constexpr int64_t kDecodingRows = 4;  // With so few rows, a matmul is bound by reading its weights.

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t panel_words(const BlockLayout& layout, int64_t depth) {
  return divide_up(depth, layout.block_size) * layout.column_bits() *
         block_weight_kernels().panel_width / 32;
}

// Each of the three methods below computes the sums for a tile of the result. It has:
//   width, most_rows   The largest tile.
//   row_unit           What the first row of a tile must be a multiple of.
//   scratch_floats     What each thread needs while it computes a tile.
//   prepared_nbytes()  The size of its copy of A, which `prepare` writes.
class Method {
 protected:
  explicit Method(const BlockGemm& gemm)
      : gemm_(gemm),
        format_(static_cast<int>(gemm.layout.format)),
        panel_width_(block_weight_kernels().panel_width),
        panel_words_(panel_words(gemm.layout, gemm.depth)) {}

  const uint32_t* panel(const BlockMatrix& matrix, int64_t left) const {
    return reinterpret_cast<const uint32_t*>(matrix.packed) + left / panel_width_ * panel_words_;
  }

  const BlockGemm& gemm_;
  const int format_;
  const int64_t panel_width_, panel_words_;
};

// Quantises A, and takes integer dot products.
class Int8Method : Method {
 public:
  explicit Int8Method(const BlockGemm& gemm, BlockDotKernels::Multiply kernel)
      : Method(gemm), kernel_(kernel) {}

  const int64_t width = panel_width_, row_unit = block_dot_kernels().tile_rows;
  // Enough rows to pay for fetching a panel, and few enough to write to few pages.
  const int64_t most_rows = 72, scratch_floats = 0;

  int64_t prepared_nbytes() const { return gemm_.rows * groups_ * sizeof(ActivationGroup); }

  void prepare(std::byte* memory, int threads) {
    a_ = reinterpret_cast<ActivationGroup*>(memory);
    const auto quantize = block_dot_kernels().formats[format_].quantize;
    const int64_t grain = row_unit * divide_up(8192, row_unit * gemm_.depth);
    parallel_for(threads, gemm_.rows, grain, [&](int64_t top, int64_t end) {
      for (; top < end; top += row_unit) {
        quantize(gemm_.a + top * gemm_.depth, std::min(row_unit, end - top), gemm_.depth,
                 a_ + top * groups_);
      }
    });
  }

  void multiply(const BlockMatrix& matrix, int64_t top, int64_t left, const BlockTile& tile,
                float*) const {
    kernel_(gemm_.layout, panel(matrix, left), a_ + top * groups_, tile.rows, groups_, tile.sums);
  }

 private:
  const BlockDotKernels::Multiply kernel_;
  const int64_t groups_ = divide_up(gemm_.depth, ActivationGroup::kSize);
  ActivationGroup* a_ = nullptr;
};

// Decodes the weights in registers, once for each row.
class RowMethod : Method {
 public:
  explicit RowMethod(const BlockGemm& gemm) : Method(gemm) {}

  // With more rows, expanding the weights once costs less.
  static constexpr int64_t most_rows = 2;
  const int64_t width = panel_width_, row_unit = 1, scratch_floats = 0;

  int64_t prepared_nbytes() const { return gemm_.rows * padded_depth_ * sizeof(float); }

  void prepare(std::byte* memory, int) {
    a_ = reinterpret_cast<float*>(memory);
    for (int64_t row = 0; row < gemm_.rows; ++row) {
      float* end = std::copy_n(gemm_.a + row * gemm_.depth, gemm_.depth, a_ + row * padded_depth_);
      std::fill_n(end, padded_depth_ - gemm_.depth, 0);
    }
  }

  void multiply(const BlockMatrix& matrix, int64_t top, int64_t left, const BlockTile& tile,
                float*) const {
    for (int64_t row = 0; row < tile.rows; ++row) {
      block_weight_kernels().formats[format_].multiply_row(gemm_.layout, panel(matrix, left),
                                                           a_ + (top + row) * padded_depth_,
                                                           blocks_, tile.sums + row * width);
    }
  }

 private:
  const int64_t blocks_ = divide_up(gemm_.depth, gemm_.layout.block_size);
  const int64_t padded_depth_ = blocks_ * gemm_.layout.block_size;
  float* a_ = nullptr;
};

// Expands a slice of the weights into the level 1 cache, for the float32 GEMM kernel to read.
class ExpandingMethod : Method {
 public:
  explicit ExpandingMethod(const BlockGemm& gemm) : Method(gemm) {}

  const int64_t width = gemm_kernels().panel_width, row_unit = gemm_kernels().tile_rows;
  const int64_t most_rows = 192, scratch_floats = 4096;

  int64_t prepared_nbytes() const { return 0; }
  void prepare(std::byte*, int) {}

  void multiply(const BlockMatrix& matrix, int64_t top, int64_t left, const BlockTile& tile,
                float* expanded) const {
    // The last strip may have fewer panels, and an activation reads all of the sums.
    if (tile.columns < width) std::fill_n(tile.sums, tile.rows * width, 0);
    Gemm part = {.rows = tile.rows,
                 .columns = tile.columns,
                 .b = {expanded, width},
                 .c = tile.sums,
                 .c_stride = width};
    for (int64_t k = 0; k < gemm_.depth; k += part.depth) {
      part.depth = std::min(scratch_floats / width, gemm_.depth - k);
      part.a = {gemm_.a + top * gemm_.depth + k, gemm_.depth};
      for (int64_t column = 0; column < tile.columns; column += panel_width_) {
        block_weight_kernels().formats[format_].expand(gemm_.layout, panel(matrix, left + column),
                                                       k, divide_up(part.depth, 16) * 16,
                                                       expanded + column, width);
      }
      gemm_kernels().multiply_panel(part, nullptr, 0);
      part.epilogue = {.addend = tile.sums, .addend_stride = width};
    }
  }
};

// The choice of int8 does not depend on the number of rows, so neither does a row's result.
template <typename Function>
auto with_method(const BlockGemm& gemm, Function function) {
  const auto& kernels = block_dot_kernels().formats[static_cast<int>(gemm.layout.format)];
  const auto kernel = gemm.fused_dot ? kernels.with_fused_dot : kernels.without_fused_dot;
  if (gemm.allows_int8 && kernel && gemm.layout.block_size % ActivationGroup::kSize == 0) {
    return function(Int8Method(gemm, kernel));
  }
  if (gemm.rows <= RowMethod::most_rows) return function(RowMethod(gemm));
  return function(ExpandingMethod(gemm));
}

// A thread's workspace holds the method's scratch, and then two tiles of sums.
int64_t tile_floats(const BlockGemm& gemm, const auto& method) {
  return divide_up(std::min(gemm.rows, method.most_rows) * method.width, 16) * 16;
}

int64_t thread_floats(const BlockGemm& gemm, const auto& method) {
  return method.scratch_floats + 2 * tile_floats(gemm, method);
}

// Fetches the lines of a tile's result while its sums are computed.
void prefetch_result(const BlockTile& tile) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t column = 0; column < tile.columns; column += 16) {
      prefetch_to_write(tile.y + row * tile.y_stride + column);
    }
  }
}

// Returns the start of a thread's share of the next matmul's weights.
IdlePrefetch upcoming_share(const BlockGemm& gemm, int slot, int workers) {
  const auto& [first, second] = gemm.upcoming;
  const int64_t streams = second.empty() ? 1 : 2, share = first.size() / workers;
  // A worker that starts ahead will also take over the end of the share before its own.
  const int64_t start =
      slot ? share * slot - std::min<int64_t>(share / 2, (20 << 10) / streams) : 0;
  const int64_t nbytes = std::min(share * (slot + 1) - start, cache_sizes().level2 / 4 / streams);
  return {uintptr_t(first.data()) + start, second.empty() ? 0 : uintptr_t(second.data()) + start,
          nbytes};
}

// A task is one block of rows by one strip of columns. Strips vary fastest, so a block of A stays
// in the cache, and each thread reads its share of the weights in order.
void run_tasks(const BlockGemm& gemm, const auto& method, float* workspace, int threads) {
  const int64_t width = method.width;
  int64_t strips = 0;
  for (const BlockMatrix& matrix : gemm.matrices.first(gemm.is_gated ? 1 : gemm.matrices.size())) {
    strips += divide_up(matrix.columns, width);
  }
  const int64_t units = divide_up(gemm.rows, method.row_unit);
  const int64_t height = divide_up(units, divide_up(gemm.rows, method.most_rows)) * method.row_unit;

  const auto compute = [&](const BlockMatrix& matrix, int64_t top, int64_t left, float* sums,
                           const float* factors, float* scratch) {
    const BlockTile tile = {sums,
                            std::min(height, gemm.rows - top),
                            std::min(width, matrix.columns - left),
                            width,
                            matrix.y ? matrix.y + top * matrix.columns + left : nullptr,
                            matrix.columns};
    Epilogue epilogue = matrix.epilogue;
    if (epilogue.bias) epilogue.bias += left;
    if (epilogue.addend) epilogue.addend += top * epilogue.addend_stride + left;
    if (tile.y) prefetch_result(tile);
    method.multiply(matrix, top, left, tile, scratch);
    block_weight_kernels().finish(tile, epilogue, factors);
  };

  const int64_t tasks = divide_up(gemm.rows, height) * strips;
  const int workers = thread_count(threads);
  const bool prefetches = workers > 1 && gemm.rows <= kDecodingRows && !gemm.upcoming[0].empty();
  const int64_t grain = divide_up(1 << 15, gemm.depth * width * std::min(height, gemm.rows));
  parallel_for(threads, tasks, grain, [&](int64_t begin, int64_t end, int slot) {
    float* scratch = workspace + slot * thread_floats(gemm, method);
    float* sums = scratch + method.scratch_floats;
    float* factors = gemm.is_gated ? sums + tile_floats(gemm, method) : nullptr;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t top = task / strips * height;
      int64_t left = task % strips * width;
      const BlockMatrix* matrix = gemm.matrices.data();
      while (left >= matrix->columns) left -= divide_up(matrix++->columns, width) * width;
      if (factors) {
        BlockMatrix second = matrix[1];
        second.y = nullptr;
        compute(second, top, left, factors, nullptr, scratch);
      }
      compute(*matrix, top, left, sums, factors, scratch);
    }
    if (prefetches) idle_prefetch = upcoming_share(gemm, slot, workers);
  });
}

// Packs the scales or the zero points of one block of one column into their zeroed row.
void pack_parameter(float value, int bits, int64_t column, int64_t width, uint32_t* row) {
  const uint32_t word = std::bit_cast<uint32_t>(value);
  if (bits == 32) {
    row[column] = word;
  } else if (column < width / 2) {
    row[column] |= word >> 16;
  } else {
    row[column - width / 2] |= word & 0xffff0000u;
  }
}

}  // namespace

int64_t packed_block_nbytes(const BlockLayout& layout, int64_t depth, int64_t columns) {
  return divide_up(columns, block_weight_kernels().panel_width) * panel_words(layout, depth) * 4;
}

void pack_blocks(const BlockLayout& layout, int64_t depth, int64_t columns,
                 const std::byte* weights, const float* scales, const float* zeros,
                 std::byte* packed, int threads) {
  const int64_t width = block_weight_kernels().panel_width, words = panel_words(layout, depth);
  const int64_t blocks = divide_up(depth, layout.block_size);
  const int64_t words_per_block = layout.block_size * bits_of(layout.format) / 32;
  const int64_t grain = divide_up(1 << 14, words + 1);
  parallel_for(threads, divide_up(columns, width), grain, [&](int64_t begin, int64_t end) {
    uint32_t* to = reinterpret_cast<uint32_t*>(packed) + begin * words;
    std::fill_n(to, (end - begin) * words, 0);
    for (int64_t left = begin * width; left < end * width; left += width) {
      for (int64_t block = 0; block < blocks; ++block) {
        uint32_t* to_zeros = to + layout.scale_bits * width / 32;
        uint32_t* to_weights = to_zeros + layout.zero_bits * width / 32;
        for (int64_t column = 0; column < std::min(width, columns - left); ++column) {
          const int64_t at = (left + column) * blocks + block;
          pack_parameter(scales[at], layout.scale_bits, column, width, to);
          if (layout.zero_bits)
            pack_parameter(zeros[at], layout.zero_bits, column, width, to_zeros);
          for (int64_t word = 0; word < words_per_block; ++word) {
            std::memcpy(to_weights + word * width + column,
                        weights + 4 * (at * words_per_block + word), 4);
          }
        }
        to = to_weights + words_per_block * width;
      }
    }
  });
}

int64_t block_workspace_nbytes(const BlockGemm& gemm, int threads) {
  return with_method(gemm, [&](const auto& method) -> int64_t {
    return thread_count(threads) * thread_floats(gemm, method) * sizeof(float) +
           method.prepared_nbytes();
  });
}

void multiply_blocks(const BlockGemm& gemm, std::byte* workspace, int threads) {
  if (gemm.rows == 0) return;
  // The kernels prefetch only what lies ahead of them. Their first weights arrive while A is
  // prepared.
  const BlockMatrix& first = gemm.matrices[gemm.is_gated];
  for (uintptr_t offset = 0; offset < 4096; offset += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(first.packed) + offset));
  }
  with_method(gemm, [&](auto method) {
    float* per_thread = reinterpret_cast<float*>(workspace);
    float* rest = per_thread + thread_count(threads) * thread_floats(gemm, method);
    method.prepare(reinterpret_cast<std::byte*>(rest), threads);
    run_tasks(gemm, method, per_thread, threads);
  });
}

}  // namespace ortcore::cpu

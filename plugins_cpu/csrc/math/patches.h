// Finds where a convolution's patches lie in its input, and builds the tables of an `IndirectGemm`.
#pragma once

#include <memory>
#include <vector>

#include "kernels/convolution.h"
#include "math/convolution.h"

namespace ortcore::cpu {

// A transposed convolution is several plain ones, or phases: along each axis, outputs that are a
// stride apart are reached by the same taps. A plain convolution has one phase.
struct PhaseAxis {
  WindowAxis window;
  int64_t first_output = 0, output_step = 1;
  int64_t first_tap = 0, tap_step = 1;
};
using Phase = std::array<PhaseAxis, 3>;

std::vector<Phase> phases_of(const Convolution& convolution);

// One thread's tables, for at most `capacity` pixels at a time.
class Patches {
 public:
  Patches(const Convolution& convolution, int64_t capacity);

  // Describes as many of a phase's pixels as fit, from `first` on, counted through the batch.
  IndirectGemm gather(const Phase& phase, int64_t first);

 private:
  void gather_line(const WindowAxis& axis, const float* line, int64_t first, int64_t count,
                   const float** sources, int64_t rows);

  const Convolution& convolution_;
  int64_t capacity_, channels_;
  // Whether the taps along the last axis make one run, which saves short loops over few channels.
  bool joined_;
  int64_t run_length_;
  std::unique_ptr<const float*[]> sources_;
  std::unique_ptr<int64_t[]> run_starts_, targets_;
  std::vector<float> zeros_;
  std::unique_ptr<float[]> copies_;  // Copies of the joined runs that are partly padding.
  float* next_copy_ = nullptr;
};

}  // namespace ortcore::cpu

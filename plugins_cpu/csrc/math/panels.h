// How one group's output channels are cut into the panels that a kernel computes at once.
#pragma once

#include "kernels/convolution.h"
#include "math/convolution.h"

namespace ortcore::cpu {

class Panels {
 public:
  explicit Panels(const FilterShape& filters) : outputs_(filters.outputs) {
    const ConvolutionKernels& kernels = convolution_kernels();
    // With so few output channels, it is faster to vectorise over the input channels.
    const bool thin = 4 * outputs_ <= kernels.lanes && filters.inputs >= 8;
    multiply = thin ? kernels.multiply_column : kernels.multiply;
    unit_ = thin ? 1 : kernels.lanes;
    width = thin ? 1 : kernels.panel_width;
    padded = round_up(outputs_, unit_);
    count = divide_rounding_up(padded, width);
    // A last panel of one vector would be slow, so it is merged into the panel before.
    if (count > 1 && padded % width == unit_) --count;
  }

  int64_t left(int64_t panel) const { return panel * width; }
  int64_t columns(int64_t panel) const {
    return panel + 1 < count ? width : outputs_ - left(panel);
  }
  int64_t padded_columns(int64_t panel) const { return round_up(columns(panel), unit_); }

  void (*multiply)(const IndirectGemm& gemm);
  int64_t count;
  int64_t width;   // The width of every panel but the last.
  int64_t padded;  // The total width of the panels.

 private:
  int64_t outputs_, unit_;
};

}  // namespace ortcore::cpu

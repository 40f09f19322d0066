// How a convolution or a pool slides along one spatial axis.
#pragma once

#include <cstdint>

namespace ortcore::cpu {

struct Interval {
  int64_t begin, end;

  [[gnu::always_inline]] int64_t size() const { return end - begin; }
};

// Those i in [0, count) for which `start + i * step` lies in [0, limit). `step` is positive.
// Always inlined, as is all else here, because kernels of every instruction set call it.
[[gnu::always_inline]] inline Interval steps_within(int64_t start, int64_t step, int64_t count,
                                                    int64_t limit) {
  const int64_t begin = start >= 0 ? 0 : (step - 1 - start) / step;
  int64_t end = count;
  if (start + (count - 1) * step >= limit)
    end = start >= limit ? 0 : (limit - 1 - start) / step + 1;
  return {begin < end ? begin : end, end};
}

// Output i reads the inputs `i * stride - before + j * dilation`, for each j below `kernel`. In a
// transposed convolution, input i adds to those outputs.
struct WindowAxis {
  int64_t input = 1, output = 1;
  int64_t kernel = 1, stride = 1, dilation = 1;
  int64_t before = 0, after = 0;

  [[gnu::always_inline]] int64_t source(int64_t i, int64_t j) const {
    return i * stride - before + j * dilation;
  }
  // The j for which output i reads an input, and not padding.
  [[gnu::always_inline]] Interval taps(int64_t i) const {
    return steps_within(source(i, 0), dilation, kernel, input);
  }
  // The number of taps including padding. The last window may reach beyond the padding too.
  [[gnu::always_inline]] int64_t padded_tap_count(int64_t i) const {
    return steps_within(i * stride, dilation, kernel, before + input + after).size();
  }
};

}  // namespace ortcore::cpu

// Multithreaded float32 attention. The matrix of scores is never stored.
#pragma once

#include "kernels/attention.h"

namespace ortcore::cpu {

// How far apart, in elements, one operand's matrices lie. Zero broadcasts.
struct HeadStrides {
  int64_t batch = 0;
  int64_t head = 0;
};

struct Attention {
  Head first = {};  // The first head of the first batch item, with all its queries.
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t group = 1;  // How many consecutive heads share one head of K and V. It divides `heads`.
  HeadStrides q = {}, k = {}, v = {}, mask = {}, output = {};
};

// In floats.
int64_t attention_scratch_size(const Attention& attention, int threads);

void attend(const Attention& attention, float* scratch, int threads);

}  // namespace ortcore::cpu

// Hints that hide the latency of memory. They may point anywhere, even at memory that is gone.
#pragma once

#include <cstdint>

namespace ortcore::cpu {

// An ordinary prefetch would leave another core its copy, and the write would still wait.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  // GCC emits this only if told that the processor has it, though those that do not ignore it.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// Memory that a thread expects to read in a later loop: one stream, or two that it reads in step.
struct IdlePrefetch {
  uintptr_t first = 0, second = 0;
  int64_t nbytes = 0;  // What is left of each.

  // Prefetches about as much as memory delivers during one pause instruction. The processor would
  // drop any more.
  void advance() {
    if (nbytes <= 0) return;
    const int step = second ? 512 : 1024;
    for (int offset = 0; offset < step; offset += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(first + offset), 0, 2);
      if (second) __builtin_prefetch(reinterpret_cast<const void*>(second + offset), 0, 2);
    }
    first += step;
    if (second) second += step;
    nbytes -= step;
  }
};

// What the calling thread prefetches while it spins in the pool. A loop's body may replace it.
inline constinit thread_local IdlePrefetch idle_prefetch;

}  // namespace ortcore::cpu

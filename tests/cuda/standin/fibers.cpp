// One fiber for each CUDA thread. A warp runs ahead as far as it can, and blocks take their warps
// in opposite orders by turns, so that a missing barrier gives a wrong result.

#undef _FORTIFY_SOURCE  // It refuses a jump between stacks.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>

#include "standin.h"

struct Place {
  unsigned x;
};

extern "C" {
Place threadIdx, blockIdx, gridDim;
}

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
enum class State { Done, AtBarrier, AtShuffle };

// A fiber is made once, and then switched to by _longjmp, which makes no system call.
struct Fiber {
  jmp_buf place;
  bool started = false;
  State state = State::Done;
  unsigned long long offered, received;
  unsigned source;
  alignas(64) char stack[32 << 10];
};

Fiber fibers[kMostThreads];
jmp_buf scheduler;
void (*kernel)(const void*);
const void* arguments;

void yield(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

void live() {
  for (;; yield(State::Done)) kernel(arguments);
}

void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = sizeof fiber.stack};
  makecontext(&context, live, 0);
  setcontext(&context);
}

bool agree(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count,
                     [&](auto& other) { return other.state == first->state; });
}

bool run_warp(unsigned first) {
  Fiber* warp = fibers + first;
  while (true) {
    for (unsigned lane = 0; lane < kWarp; ++lane) resume(first + lane);
    if (!agree(warp, kWarp)) return false;
    if (warp->state != State::AtShuffle) return true;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      warp[lane].received = warp[warp[lane].source % kWarp].offered;
    }
  }
}

}  // namespace

extern "C" void __syncthreads() { yield(State::AtBarrier); }

extern "C" unsigned long long standin_exchange(unsigned long long value, unsigned lane) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value;
  fiber.source = lane;
  yield(State::AtShuffle);
  return fiber.received;
}

bool standin::run_grid(void (*function)(const void*), const void* given, unsigned blocks,
                       unsigned threads) {
  static bool backwards = false, finished = true;
  if (!finished) {
    for (Fiber& fiber : fibers) fiber.started = false;
  }
  finished = false;
  kernel = function;
  arguments = given;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    backwards = !backwards;
    do {
      for (unsigned first = 0; first < threads; first += kWarp) {
        if (!run_warp(backwards ? threads - kWarp - first : first)) return false;
      }
      if (!agree(fibers, threads)) return false;
    } while (fibers->state != State::Done);
  }
  return finished = true;
}

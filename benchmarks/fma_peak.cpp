// Prints the GFLOP/s of float32 multiply-adds on argv[1] threads, with nothing else to wait for.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes)));

constexpr int kChains = 12;  // More than latency times units, and fewer than the registers.
constexpr long kSteps = 20'000'000;

volatile float factor = 0.5f, sink;

void multiply_and_add() {
  const Vector scale = Vector{} + factor, shift = Vector{} + factor;
  Vector sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = Vector{} + factor * chain;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * scale + shift;
  }
  Vector total = {};
  for (int chain = 0; chain < kChains; ++chain) total += sums[chain];
  for (int lane = 0; lane < kLanes; ++lane) sink = total[lane];
}

int main(int, char** argv) {
  const int count = std::atoi(argv[1]);
  double best = 1e9;
  for (int trial = 0; trial < 10; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> threads;
      for (int thread = 0; thread < count; ++thread) threads.emplace_back(multiply_and_add);
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  std::printf("%f\n", 2.0 * kLanes * kChains * kSteps * count / best / 1e9);
}

// Prints the GB/s at which argv[1] threads read a gibibyte of memory, with nothing else to do.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

constexpr size_t kBytes = size_t{1} << 30, kLine = 64, kPrefetchDistance = 4096;

std::atomic<char> sink;

// Memory delivers whole cache lines, so reading one byte of each is enough.
void scan(const char* bytes, size_t count) {
  char sum = 0;
  for (size_t i = 0; i < count; i += kLine) {
    __builtin_prefetch(bytes + i + kPrefetchDistance);
    sum ^= bytes[i];
  }
  sink = sum;
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  char* bytes = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes + (2 << 20)));
  madvise(bytes, kBytes, MADV_HUGEPAGE);
  std::memset(bytes, 1, kBytes);
  double best = 0;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> readers;
      for (int i = 0; i < threads; ++i) {
        readers.emplace_back(scan, bytes + kBytes / threads * i, kBytes / threads);
      }
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, kBytes / seconds.count() / 1e9);
  }
  std::printf("%f\n", best);
}

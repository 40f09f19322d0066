#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>

#include "arena.h"
#include "harness.h"

namespace ortcore::cpu::testing {
namespace {

struct Heap final : RawAllocator {
  explicit Heap(std::atomic<int>& live) : live(live) {}

  RawBlock allocate(size_t nbytes) override {
    ++live;
    return {nullptr, 0, static_cast<std::byte*>(std::aligned_alloc(alignment, nbytes))};
  }
  void free(const RawBlock& block) noexcept override {
    --live;
    std::free(block.host);
  }
  bool seal(const RawBlock&) override { return false; }
  void empty_cache() override {}

  std::atomic<int>& live;
};

// Returns whether every buffer still held this thread's mark when it was dropped.
bool churn(Arena& arena, int thread) {
  const auto mark = static_cast<std::byte>(thread);
  std::deque<std::shared_ptr<Buffer>> held;
  bool intact = true;
  for (int round = 0; round < 200; ++round) {
    const StreamTag stream = round % 2 ? arena.open_stream() : kNoStream;
    for (int index = 0; index < 10; ++index) {
      const auto lifetime = index % 3 ? Lifetime::Workspace : Lifetime::Lasting;
      held.push_back(arena.allocate(1 + (round * 977 + index * 131) % 5000, lifetime, stream));
      std::fill_n(held.back()->host, held.back()->nbytes, mark);
      if (held.size() < 7) continue;
      const Buffer& oldest = *held.front();
      intact &= std::count(oldest.host, oldest.host + oldest.nbytes, mark) == int(oldest.nbytes);
      held.pop_front();
    }
    arena.close_stream(stream);
    if (round % 16 == thread) arena.shrink();
  }
  return intact;
}

TEST(arena, threads_that_allocate_free_and_shrink_never_share_a_byte) {
  for (const bool pooled : {true, false}) {
    std::atomic<int> live = 0, intact = 0;
    const auto statistics = std::make_shared<Statistics>();
    const ArenaConfig config{.first_block_nbytes = 4096, .pooled = pooled};
    const auto arena =
        std::make_shared<Arena>(std::make_unique<Heap>(live), config, statistics, nullptr, "heap");
    {
      std::vector<std::jthread> threads;
      for (int thread = 0; thread < 4; ++thread) {
        threads.emplace_back([&, thread] { intact += churn(*arena, thread); });
      }
    }
    arena->shrink();
    const Statistics end = statistics->snapshot();
    CHECK(intact == 4 && live == 0);
    CHECK(end.bytes_in_use == 0 && end.bytes_reserved == 0 && end.allocations == 8000);
  }
}

}  // namespace
}  // namespace ortcore::cpu::testing

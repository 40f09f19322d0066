#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "harness.h"
#include "parallel/processors.h"
#include "parallel/thread_pool.h"

namespace ortcore::cpu::testing {
namespace {

template <typename Function>
void run(ThreadPool& pool, int threads, int64_t count, int64_t grain, const Function& function) {
  pool.run(threads, count, grain, LoopBody(&function));
}

// Calls `function(slot)` once on each of the pool's threads, all at the same time.
template <typename Function>
void on_every_thread(ThreadPool& pool, const Function& function) {
  std::atomic<int> arrived = 0;
  run(pool, pool.size(), pool.size(), 1, [&](int64_t, int64_t, int slot) {
    for (++arrived; arrived < pool.size();) std::this_thread::yield();
    function(slot);
  });
}

bool process_pool_covers(int64_t count) {
  std::vector<int> visits(count);
  parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  return visits == std::vector<int>(count, 1);
}

TEST(pool, every_index_is_visited_once_from_an_exclusive_slot) {
  ThreadPool pool(4);
  for (int round = 0; round < 2000; ++round) {
    const int64_t count = 1 + round * 7 % 1031, grain = 1 + round % 5;
    const int threads = 1 + round % 4;
    describe({count, grain, threads});
    std::vector<int> visits(count);
    std::vector<int64_t> per_slot(threads);
    run(pool, threads, count, grain, [&](int64_t begin, int64_t end, int slot) {
      CHECK(begin % grain == 0 && begin < end);
      per_slot.at(slot) += end - begin;
      for (int64_t i = begin; i < end; ++i) ++visits.at(i);
    });
    CHECK(visits == std::vector<int>(count, 1));
    int64_t total = 0;
    for (int64_t share : per_slot) total += share;
    CHECK(total == count);
  }
}

TEST(pool, workers_wake_however_long_they_have_been_idle) {
  ThreadPool pool(3);
  for (int microseconds = 0; microseconds < 2000; microseconds += 40) {
    std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
    std::atomic<int> slots = 0;
    on_every_thread(pool, [&](int slot) { slots += 1 << slot; });
    CHECK(slots == 0b111);
  }
}

TEST(pool, others_take_over_the_share_of_a_stalled_thread) {
  ThreadPool pool(2);
  std::atomic<int64_t> done = 0;
  run(pool, 2, 100, 1, [&](int64_t begin, int64_t end) {
    while (begin == 0 && done < 99) std::this_thread::yield();
    done += end - begin;
  });
  CHECK(done == 100);
}

TEST(pool, nested_and_concurrent_loops_run_on_their_callers) {
  ThreadPool pool(2);
  std::atomic<int64_t> total = 0;
  const auto inner = [&] {
    run(pool, 2, 50, 1, [&](int64_t begin, int64_t end) { total += end - begin; });
  };
  on_every_thread(pool, [&](int) {
    inner();
    std::thread(inner).join();
  });
  CHECK(total == 200);

  std::vector<std::jthread> callers;
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&] {
      for (int round = 0; round < 1000; ++round) inner();
    });
  }
  callers.clear();
  CHECK(total == 200 + 4 * 1000 * 50);
}

TEST(pool, an_exception_reaches_the_caller_and_the_pool_lives_on) {
  ThreadPool pool(3);
  for (int throwers : {0b001, 0b100, 0b111, 0b000}) {
    bool caught = false;
    try {
      on_every_thread(pool, [&](int slot) {
        if (throwers >> slot & 1) throw std::out_of_range("thrown");
      });
    } catch (const std::out_of_range&) {
      caught = true;
    }
    CHECK(caught == (throwers != 0));
  }
}

TEST(pool, workers_use_the_floating_point_mode_of_the_caller) {
  ThreadPool pool(3);
  const FloatMode usual = float_mode();
  for (bool flush : {false, true, false}) {
    set_float_mode(flush ? usual | kSubnormalsAsZero : usual);
    std::atomic<int> zeros = 0;
    on_every_thread(pool, [&](int) {
      volatile float tiny = 0x1p-126f;
      volatile float half = tiny / 2;
      zeros += half == 0;
    });
    set_float_mode(usual);
    CHECK(zeros == (flush ? 3 : 0));
  }
}

struct StopWhenAsked final : StopCheck {
  void poll() override {
    CHECK(std::this_thread::get_id() == owner);
    if (asked) throw std::out_of_range("stopped");
  }

  const std::thread::id owner = std::this_thread::get_id();
  std::atomic<bool> asked = false;
};

template <typename Function>
bool is_stopped(const Function& function) {
  try {
    function();
  } catch (const std::out_of_range&) {
    return true;
  }
  return false;
}

TEST(pool, a_loop_that_would_take_years_stops_on_any_number_of_threads) {
  ThreadPool pool(3);
  for (int threads : {1, 2, 3}) {
    StopWhenAsked check;
    const StopScope scope(&check);
    CHECK(is_stopped([&] {
      run(pool, threads, int64_t{1} << 50, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) check.asked = true;
      });
    }));
  }
  on_every_thread(pool, [](int) {});
}

TEST(pool, a_caller_with_nothing_left_to_do_stops_a_nested_loop_on_a_worker) {
  ThreadPool pool(2);
  StopWhenAsked check;
  const StopScope scope(&check);
  CHECK(is_stopped([&] {
    on_every_thread(pool, [&](int slot) {
      if (slot == 0) return;
      parallel_for(1, int64_t{1} << 50, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) check.asked = true;
      });
    });
  }));
}

// ThreadSanitizer and qemu-user both refuse to start threads in the child of a threaded process.
#if !defined(__SANITIZE_THREAD__) && defined(__x86_64__)
TEST(pool, a_child_forked_mid_loop_gets_a_pool_of_its_own) {
  const std::jthread busy([](std::stop_token stop) {
    while (!stop.stop_requested()) process_pool_covers(1000);
  });
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      const int threads = thread_count(2);
      std::atomic<int> arrived = 0;
      parallel_for(threads, threads, 1, [&](int64_t, int64_t) {
        for (++arrived; arrived < threads;) std::this_thread::yield();
      });
      _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
}
#endif

TEST(pool, the_process_pool_covers_any_count) {
  for (int64_t count : {0, 1, 2, 1000}) CHECK(process_pool_covers(count));
  CHECK(thread_count(0) == usable_processors(Affinity::of_process()));
  CHECK(thread_count(1 << 20) == thread_count(0));
}

TEST(pool, the_tightest_cgroup_quota_wins) {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("ortcore-cgroup-" + std::to_string(getpid()));
  const auto write = [&](const char* path, const char* text) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  CHECK(!cgroup_processors(root));
  write("proc/self/cgroup", "0::/a/b\n");
  write("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  CHECK(!cgroup_processors(root));
  write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/a/cpu.max", "250000 100000\n");
  CHECK(cgroup_processors(root) == 3);

  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/c\n");
  write("sys/fs/cgroup/cpu/c/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/c/cpu.cfs_quota_us", "-1\n");
  CHECK(!cgroup_processors(root));
  write("sys/fs/cgroup/cpu/c/cpu.cfs_quota_us", "50000\n");
  CHECK(cgroup_processors(root) == 1);
  fs::remove_all(root);
}

}  // namespace
}  // namespace ortcore::cpu::testing

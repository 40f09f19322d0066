// Which processors this process may use, and how many it may keep busy.
#pragma once

#include <sched.h>

#include <optional>
#include <string>
#include <thread>

namespace ortcore::cpu {

// A set of processors that threads may run on.
class Affinity {
 public:
  // Linux keeps a mask for each thread. The process's is the main thread's, which is the one that
  // `taskset -p` shows and sets. In a forked child, that is the thread that called `fork`.
  static Affinity of_process();

  int count() const;
  void apply_to(std::thread& thread) const;

 private:
#ifdef __linux__
  std::optional<cpu_set_t> mask_;  // Empty on a machine with more processors than it can hold.
#endif
};

// The tightest CPU quota of the process's cgroups (version 1 or 2) and their ancestors, rounded
// up to whole processors. `root` is put before every path that is read.
std::optional<int> cgroup_processors(const std::string& root = "");

// The smaller of the affinity's size and the quota; at least one.
int usable_processors(const Affinity& affinity);

}  // namespace ortcore::cpu

#include "parallel/processors.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

namespace ortcore::cpu {
namespace {

// No limit reads as "max" in version 2, and as -1 in version 1.
std::optional<int> quota_in(const std::string& folder, bool version2) {
  double quota = 0, period = 0;
  if (version2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min(std::ceil(quota / period), 1e6));
}

}  // namespace

Affinity Affinity::of_process() {
  Affinity affinity;
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(getpid(), sizeof mask, &mask) == 0) affinity.mask_ = mask;
#endif
  return affinity;
}

int Affinity::count() const {
#ifdef __linux__
  if (mask_) return CPU_COUNT(&*mask_);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

// This fails only if the process has since lost all of these processors. The thread then keeps the
// mask that it inherited.
void Affinity::apply_to([[maybe_unused]] std::thread& thread) const {
#ifdef __linux__
  if (mask_) pthread_setaffinity_np(thread.native_handle(), sizeof *mask_, &*mask_);
#endif
}

std::optional<int> cgroup_processors(const std::string& root) {
  std::optional<int> tightest;
  std::ifstream groups(root + "/proc/self/cgroup");
  std::string id, controllers, path;
  while (getline(groups, id, ':') && getline(groups, controllers, ':') && getline(groups, path)) {
    const bool version2 = controllers.empty();
    if (!version2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (version2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    while (true) {
      const auto quota = quota_in(mount + path, version2);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      const size_t slash = path.rfind('/');
      if (slash == std::string::npos) break;
      path.resize(slash);
    }
  }
  return tightest;
}

int usable_processors(const Affinity& affinity) {
  const int allowed = std::max(affinity.count(), 1);
  return std::min(allowed, cgroup_processors().value_or(allowed));
}

}  // namespace ortcore::cpu

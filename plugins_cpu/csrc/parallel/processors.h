// How many processors this process may keep busy.
#pragma once

#include <optional>
#include <string>

namespace ortcore::cpu {

// The tightest CPU quota of the process's cgroups (version 1 or 2) and their ancestors, rounded
// up to whole processors. `root` is put before every path that is read.
std::optional<int> cgroup_processors(const std::string& root = "");

// The smaller of the affinity mask's size and the quota; at least one.
int usable_processors();

}  // namespace ortcore::cpu

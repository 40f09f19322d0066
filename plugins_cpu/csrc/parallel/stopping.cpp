#include "parallel/stopping.h"

#include <utility>

namespace ortcore::cpu {
namespace {

thread_local StopCheck* current_check = nullptr;

}  // namespace

StopScope::StopScope(StopCheck* check) : previous_(std::exchange(current_check, check)) {}

StopScope::~StopScope() { current_check = previous_; }

void check_stop() {
  if (current_check) current_check->poll();
}

}  // namespace ortcore::cpu

#include "engine/helper.h"

namespace ortcore::cpu {
namespace {

constinit const Helper* helpers = nullptr;

}  // namespace

Helper::Helper(const char* name, Function function)
    : name_(name), function_(function), next_(helpers) {
  helpers = this;
}

int64_t Helper::call(std::string_view name, Arrays arrays, const Attributes& settings) {
  for (const Helper* helper = helpers; helper; helper = helper->next_) {
    if (helper->name_ == name) return helper->function_(arrays, settings);
  }
  throw Error(ErrorKind::Fail, "No native helper is named " + std::string(name) + ".");
}

}  // namespace ortcore::cpu

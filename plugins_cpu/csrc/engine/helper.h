// Native functions that Python calls while it lowers a node, such as the packers of weights.
#pragma once

#include "engine/attributes.h"
#include "engine/checks.h"

namespace ortcore::cpu {

// Names a function for `_native.call_helper`. Define one at namespace scope, beside its step:
//   const Helper kPack("pack_filters", pack_filters);
// It is given the bytes of contiguous arrays, and checks their sizes before it uses them.
class Helper {
 public:
  using Arrays = std::span<const std::span<std::byte>>;
  using Function = int64_t (*)(Arrays arrays, const Attributes& settings);

  Helper(const char* name, Function function);

  static int64_t call(std::string_view name, Arrays arrays, const Attributes& settings);

 private:
  const char* name_;
  Function function_;
  const Helper* next_;
};

}  // namespace ortcore::cpu

// Calling onnxruntime, and being called by it: statuses, the GIL and lists of settings.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "declarations.h"
#include "ortcore/python.h"

namespace ortcore::bridge {

namespace py = pybind11;

// Filled in when the library is first registered.
inline ort::Api api;

// Fills `api`. Returns false, with only `CreateStatus` filled in, if onnxruntime is too old.
bool load_api(const ort::ApiBase& base);

// Throws a failure that onnxruntime returned.
void check(ort::Status status);

// For a call that may fail only to say that there is nothing to give.
bool succeeds(ort::Status status);

// Calls a function whose last parameter receives its result.
template <typename Result, typename Function, typename... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

// Calls a pair of functions, of which the first counts a list and the second fills it.
template <typename Owner, typename Item>
std::vector<Item> get_list(ort::Status (*count)(const Owner*, size_t*),
                           ort::Status (*fill)(const Owner*, Item*, size_t), const Owner* owner) {
  std::vector<Item> items(get<size_t>(count, owner));
  if (!items.empty()) check(fill(owner, items.data(), items.size()));
  return items;
}

// Holds an object that one of onnxruntime's Release functions frees.
template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

using Settings = std::map<std::string, std::string>;

Settings read_settings(const OrtKeyValuePairs* pairs);
Owned<OrtKeyValuePairs> write_settings(const Settings& settings);

// Needs the GIL. Bytes that are not UTF-8 survive as surrogates, as in ortcore's own loader.
py::str decode(std::string_view bytes);

// Needs the GIL. Turns the exception that is being handled into a status with its text.
ort::Status current_exception_as_status();

// Runs `work` with the GIL, which the calling thread may or may not hold already.
template <typename Work>
ort::Status call_python(const Work& work) {
  if (!interpreter_is_running()) {
    return api.CreateStatus(ort::kFail,
                            "An ortcore provider needs a running Python interpreter, and this "
                            "process has none or is exiting.");
  }
  const WithGil gil;
  try {
    unless_exiting(work);
    return nullptr;
  } catch (const std::exception&) {
    return current_exception_as_status();
  }
}

}  // namespace ortcore::bridge

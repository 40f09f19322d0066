#include "api.h"

#include <cstdio>

namespace ortcore::bridge {

bool load_api(const ort::ApiBase& base) {
  const ort::Slot* table = base.GetApi(ort::kApiVersion);
  if (!table) {
    api.CreateStatus = reinterpret_cast<decltype(api.CreateStatus)>(base.GetApi(1)[0]);
    return false;
  }
  if (api.GetEpApi) return true;  // Other threads may be using it.
#define ORTCORE_LOAD(slot, name, ...) api.name = reinterpret_cast<decltype(api.name)>(table[slot]);
  ORTCORE_API_FUNCTIONS(ORTCORE_LOAD)
  table = api.GetEpApi();
  ORTCORE_EP_API_FUNCTIONS(ORTCORE_LOAD)
  // Asking for a version that onnxruntime lacks would print an error.
  unsigned minor = 0;
  std::sscanf(base.GetVersionString(), "1.%u", &minor);
  if (minor >= ort::kPreallocatedOutputRelease) {
    table = base.GetApi(ort::kPreallocatedOutputRelease);
    ORTCORE_LOAD(ort::kPreallocatedOutputSlot, KernelContext_GetPreallocatedOutput)
  }
#undef ORTCORE_LOAD
  return true;
}

void check(ort::Status status) {
  if (!status) return;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw Error(ErrorKind::Fail, api.GetErrorMessage(status));
}

bool succeeds(ort::Status status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

Settings read_settings(const OrtKeyValuePairs* pairs) {
  const char *const *keys, *const *values;
  size_t count;
  api.GetKeyValuePairs(pairs, &keys, &values, &count);
  Settings settings;
  for (size_t index = 0; index < count; ++index) settings[keys[index]] = values[index];
  return settings;
}

Owned<OrtKeyValuePairs> write_settings(const Settings& settings) {
  OrtKeyValuePairs* pairs;
  api.CreateKeyValuePairs(&pairs);
  for (const auto& [key, value] : settings) api.AddKeyValuePair(pairs, key.c_str(), value.c_str());
  return {pairs, api.ReleaseKeyValuePairs};
}

py::str decode(std::string_view bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "surrogateescape");
}

// The code is never EP_FAIL, since onnxruntime's Python class answers that by moving the whole
// session to the CPU.
ort::Status current_exception_as_status() {
  try {
    throw;
  } catch (const py::error_already_set& error) {
    try {
      const auto describe = py::module_::import("ortcore_onnxruntime._outbound").attr("describe");
      const py::tuple described = describe(error.value());
      const auto code = described[0].cast<bool>() ? ort::kInvalidArgument : ort::kFail;
      const ort::Status status = api.CreateStatus(code, described[1].cast<std::string>().c_str());
      // Ctrl-C cannot pass through onnxruntime, so it strikes again when the call has returned.
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      return status;
    } catch (const std::exception&) {
      return api.CreateStatus(ort::kFail, error.what());
    }
  } catch (const std::exception& error) {
    return api.CreateStatus(ort::kFail, error.what());
  }
}

}  // namespace ortcore::bridge

// The library's entry points, and the factory through which onnxruntime lists and opens devices.
#include <pybind11/stl.h>

#include <algorithm>

#include "fused_node.h"
#include "operators.h"
#include "session.h"

namespace ortcore::bridge {
namespace {

class Factory final : public ort::EpFactory {
 public:
  // Needs the GIL. `provider` is Python's `ExportedProvider`.
  explicit Factory(py::object provider)
      : name_(provider.attr("name").cast<std::string>()),
        vendor_(provider.attr("vendor").cast<std::string>()),
        version_(provider.attr("version").cast<std::string>()),
        vendor_id_(provider.attr("vendor_id").cast<uint32_t>()),
        provider_(hold(provider)),
        domains_(create_domains(name_, provider.attr("operators"))) {
    memories_->copy = hold(provider.attr("copy"));
    GetName = [](const ort::EpFactory* self) { return of(self).name_.c_str(); };
    GetVendor = [](const ort::EpFactory* self) { return of(self).vendor_.c_str(); };
    GetVersion = [](const ort::EpFactory* self) { return of(self).version_.c_str(); };
    GetVendorId = [](const ort::EpFactory* self) { return of(self).vendor_id_; };
    GetSupportedDevices = [](ort::EpFactory* self, const OrtHardwareDevice* const* found,
                             size_t found_count, OrtEpDevice** devices, size_t room,
                             size_t* count) {
      *count = 0;
      return call_python([&] {
        auto& factory = *static_cast<Factory*>(self);
        for (py::handle device : held(factory.provider_).attr("devices")) {
          if (*count == room) break;
          devices[*count] = factory.create_device(device, {found, found_count});
          ++*count;
        }
      });
    };
    CreateEp = [](ort::EpFactory* self, const OrtHardwareDevice* const*,
                  const OrtKeyValuePairs* const* metadata, size_t count,
                  const OrtSessionOptions* options, const OrtLogger* logger, ort::Ep** ep) {
      return call_python([&] { *ep = of(self).open({metadata, count}, options, logger); });
    };
    ReleaseEp = [](ort::EpFactory*, ort::Ep* ep) { release_ep(ep); };
    CreateAllocator = [](ort::EpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                         ort::Allocator** allocator) {
      return call_python([&] { *allocator = create_allocator(of(self).memory_for(info)); });
    };
    ReleaseAllocator = [](ort::EpFactory*, ort::Allocator* done) { release_allocator(done); };
    CreateDataTransfer = [](ort::EpFactory* self, ort::DataTransfer** transfer) -> ort::Status {
      const auto& memories = of(self).memories_;
      *transfer = memories->all.empty() ? nullptr : create_data_transfer(memories);
      return nullptr;
    };
    GetNumCustomOpDomains = [](ort::EpFactory* self, size_t* count) -> ort::Status {
      *count = of(self).domains_.size();
      return nullptr;
    };
    GetCustomOpDomains = [](ort::EpFactory* self, OrtCustomOpDomain** domains,
                            size_t count) -> ort::Status {
      std::copy_n(of(self).domains_.begin(), count, domains);
      return nullptr;
    };
    // Every run and copy is complete when it returns.
    IsStreamAware = [](const ort::EpFactory*) { return false; };
  }

  // Lets go of the provider. The factory itself stays, since a session or a value that outlives
  // the registration still calls `ReleaseEp` and `ReleaseAllocator` through it.
  void retire() {
    if (!interpreter_is_running()) return;
    provider_.reset();
    memories_.reset();
    hardware_.clear();
  }

 private:
  static const Factory& of(const ort::EpFactory* self) {
    return *static_cast<const Factory*>(self);
  }

  OrtEpDevice* create_device(py::handle device, std::span<const OrtHardwareDevice* const> found) {
    const auto metadata = write_settings(device.attr("metadata").cast<Settings>());
    const OrtHardwareDevice* hardware = hardware_for(device, metadata.get(), found);
    auto* created = get<OrtEpDevice*>(api.CreateEpDevice, this, hardware, metadata.get(), nullptr);
    for (py::handle memory : device.attr("memories")) {
      memories_->all.push_back(std::make_shared<Memory>(memory));
      check(api.EpDevice_AddAllocatorInfo(created, memories_->all.back()->info()));
    }
    return created;
  }

  // onnxruntime's search finds the CPU, but cannot say which of its other finds a device is.
  const OrtHardwareDevice* hardware_for(py::handle device, const OrtKeyValuePairs* metadata,
                                        std::span<const OrtHardwareDevice* const> found) {
    const auto name = device.attr("type").cast<std::string>();
    const auto type = name == "cpu"   ? ort::kCpuHardware
                      : name == "gpu" ? ort::kGpuHardware
                                      : ort::kNpuHardware;
    const auto same = std::ranges::find(found, type, api.HardwareDevice_Type);
    if (type == ort::kCpuHardware && same != found.end()) return *same;
    auto* created = get<OrtHardwareDevice*>(
        api.CreateHardwareDevice, type, device.attr("vendor_id").cast<uint32_t>(),
        device.attr("device_id").cast<uint32_t>(), vendor_.c_str(), metadata);
    return hardware_.emplace_back(created, api.ReleaseHardwareDevice).get();
  }

  ort::Ep* open(std::span<const OrtKeyValuePairs* const> metadata, const OrtSessionOptions* options,
                const OrtLogger* logger) const {
    std::vector<Settings> devices;
    for (const OrtKeyValuePairs* pairs : metadata) devices.push_back(read_settings(pairs));
    const Owned<OrtKeyValuePairs> config(
        get<OrtKeyValuePairs*>(api.GetSessionOptionsConfigEntries, options),
        api.ReleaseKeyValuePairs);
    py::object session = held(provider_).attr("open")(devices, read_settings(config.get()));
    return create_ep(name_, std::move(session), memories_, logger);
  }

  std::shared_ptr<Memory> memory_for(const OrtMemoryInfo* info) const {
    for (const auto& memory : memories_->all) {
      if (get<int>(api.CompareMemoryInfo, memory->info(), info) == 0) return memory;
    }
    throw Error(ErrorKind::InvalidArgument, name_ + " has no such memory.");
  }

  std::string name_;
  std::string vendor_;
  std::string version_;
  uint32_t vendor_id_;
  Opaque provider_;
  std::vector<OrtCustomOpDomain*> domains_;
  std::shared_ptr<Memories> memories_ = std::make_shared<Memories>();
  std::vector<Owned<OrtHardwareDevice>> hardware_;
};

}  // namespace
}  // namespace ortcore::bridge

using namespace ortcore;
using namespace ortcore::bridge;

ort::Status CreateEpFactories(const char* name, const ort::ApiBase* base, const OrtLogger*,
                              ort::EpFactory** factories, size_t /*room*/, size_t* count) {
  if (!load_api(*base)) {
    const std::string version = base->GetVersionString();
    return api.CreateStatus(ort::kFail,
                            ("ortcore needs onnxruntime 1.24 or later, not " + version).c_str());
  }
  return call_python([&] {
    // Python never unloads a module, so this also keeps the library's code after unregistering.
    py::module_::import("ortcore_onnxruntime._outbound._library");
    const auto package = py::module_::import("ortcore_onnxruntime._outbound");
    factories[0] = new Factory(package.attr("export")(decode(name), base->GetVersionString()));
    *count = 1;
  });
}

ort::Status ReleaseEpFactory(ort::EpFactory* factory) {
  static_cast<Factory*>(factory)->retire();
  return nullptr;
}

PYBIND11_MODULE(_library, module) {
  import_ortcore();
  bind_kernel_call(module);
}

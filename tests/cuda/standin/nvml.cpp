// NVML, with the GPUs that STANDIN_NVML describes as "name,major,bus,mig" and separates by ";".
// NVIDIA ships its header apart from the others, so the few types are declared here.

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr int kSuccess = 0, kUninitialized = 1, kNotSupported = 3, kDriverNotLoaded = 9;

struct Gpu {
  char name[64];
  int major;
  unsigned bus;
  int mig;  // -1 where the GPU cannot be partitioned.
};

struct PciInfo {
  char legacy_bus_id[16];
  unsigned domain, bus, device;
};

std::vector<Gpu> gpus;

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) {
  const char* given = getenv("STANDIN_NVML");
  std::istringstream text(given ? given : "Stand-in GPU,9,1,0;Stand-in GPU,9,2,-1");
  for (std::string item; std::getline(text, item, ';');) {
    Gpu& gpu = gpus.emplace_back();
    sscanf(item.c_str(), "%63[^,],%d,%u,%d", gpu.name, &gpu.major, &gpu.bus, &gpu.mig);
  }
  return gpus.empty() ? kDriverNotLoaded : kSuccess;
}

int nvmlShutdown() {
  gpus.clear();
  return kSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpus.size();
  return gpus.empty() ? kUninitialized : kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu** gpu) {
  *gpu = &gpus.at(index);
  return kSuccess;
}

int nvmlDeviceGetName(const Gpu* gpu, char* name, unsigned length) {
  snprintf(name, length, "%s", gpu->name);
  return kSuccess;
}

int nvmlDeviceGetUUID(const Gpu* gpu, char* uuid, unsigned length) {
  snprintf(uuid, length, "GPU-%u0000000-aaaa-bbbb-cccc-dddddddddddd", gpu->bus);
  return kSuccess;
}

int nvmlDeviceGetPciInfo_v3(const Gpu* gpu, PciInfo* info) {
  *info = {"", 0, gpu->bus, 0};
  return kSuccess;
}

int nvmlDeviceGetCudaComputeCapability(const Gpu* gpu, int* major, int* minor) {
  *major = gpu->major;
  *minor = 0;
  return kSuccess;
}

int nvmlDeviceGetMigMode(const Gpu* gpu, unsigned* current, unsigned* pending) {
  *current = *pending = gpu->mig;
  return gpu->mig < 0 ? kNotSupported : kSuccess;
}

}  // extern "C"

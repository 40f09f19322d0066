// Two devices, their contexts and their memory.

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "driver.h"

namespace standin {
namespace {

constexpr size_t kPage = 4096, kGranularity = 2 << 20, kTotal = size_t{2} << 30;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
thread_local std::vector<int> contexts;
std::map<CUmemGenericAllocationHandle, size_t> physical;
sigjmp_buf recovery;
pid_t started_by = 0;  // A forked child can neither use its parent's driver nor start another.

size_t in_use() {
  size_t total = 0;
  for (auto& [address, block] : driver().blocks) total += block.nbytes;
  return total;
}

size_t paged(size_t nbytes) { return (nbytes + kPage - 1) / kPage * kPage; }

// A block is filled with NaNs, and followed by a page that faults.
CUresult allocate(CUdeviceptr* address, size_t nbytes, Kind kind) {
  if (nbytes > kTotal - in_use()) return CUDA_ERROR_OUT_OF_MEMORY;
  void* pages = mmap(nullptr, paged(nbytes) + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (kind != Kind::Reserved) {
    mprotect(pages, nbytes, kReadWrite);
    memset(pages, 0xff, nbytes);
    if (kind == Kind::Device) mprotect(pages, nbytes, PROT_NONE);
  }
  *address = uintptr_t(pages);
  const bool mapped = kind != Kind::Reserved;
  driver().blocks[*address] = {nbytes, kind, current_device(), mapped ? kReadWrite : 0, mapped};
  return CUDA_SUCCESS;
}

// Freeing does not wait here, so work that is still queued on the block finds it gone.
CUresult release(uintptr_t address, Kind kind) {
  const auto found = driver().blocks.find(address);
  CHECK(found != driver().blocks.end() && found->second.kind == kind);
  mmap(reinterpret_cast<void*>(address), paged(found->second.nbytes), PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  driver().blocks.erase(found);
  return CUDA_SUCCESS;
}

// The host faults on a device's memory, except while a loop keeps so many blocks alive that two
// system calls for each, at every wait, would take minutes.
void expose(bool exposed) {
  constexpr size_t kMostHidden = 256;
  if (!exposed && driver().blocks.size() > kMostHidden) return;
  for (auto& [address, block] : driver().blocks) {
    const int wanted = exposed ? block.protection : 0;
    if (block.kind == Kind::Pinned || block.exposure == wanted) continue;
    mprotect(reinterpret_cast<void*>(address), block.nbytes, block.exposure = wanted);
  }
}

int device_of(CUcontext context) { return int(reinterpret_cast<uintptr_t>(context)) - 0x1000; }

}  // namespace

Driver& driver() {
  static Driver* state = new Driver;
  return *state;
}

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

bool require(bool condition, const std::string& rule) {
  std::lock_guard lock(driver().mutex);
  if (!condition) driver().violations += rule + "\n";
  return condition;
}

void count(const std::string& name) {
  std::lock_guard lock(driver().mutex);
  ++driver().counters[name];
}

int current_device() { return contexts.empty() ? -1 : contexts.back(); }

Block* block_at(uintptr_t address, size_t nbytes) {
  auto after = driver().blocks.upper_bound(address);
  if (after == driver().blocks.begin()) return nullptr;
  auto& [start, block] = *--after;
  return address + nbytes <= start + block.nbytes ? &block : nullptr;
}

bool accessible(const void* address, size_t nbytes) {
  std::lock_guard lock(driver().mutex);
  const Block* block = block_at(uintptr_t(address), nbytes);
  return block && block->protection &&
         (block->kind == Kind::Pinned || block->device == current_device());
}

void on_device(int device, const std::function<void()>& work) {
  static int depth = 0;
  if (driver().sticky) return;
  contexts.push_back(device);
  if (depth++ > 0) {
    work();
  } else {
    const size_t context_count = contexts.size();
    struct sigaction handler = {}, before;
    handler.sa_handler = [](int) { siglongjmp(recovery, 1); };
    expose(true);
    sigaction(SIGSEGV, &handler, &before);
    if (sigsetjmp(recovery, 1)) {
      driver().sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
      contexts.resize(context_count);
      depth = 1;
    } else {
      work();
    }
    sigaction(SIGSEGV, &before, nullptr);
    expose(false);
  }
  --depth;
  contexts.pop_back();
}

}  // namespace standin

using namespace standin;

extern "C" {

long standin_counter(const char* name) {
  std::lock_guard lock(driver().mutex);
  return driver().counters[name];
}

const char* standin_take_violations() {
  static std::string taken;
  std::lock_guard lock(driver().mutex);
  taken = driver().violations;
  driver().violations.clear();
  return taken.c_str();
}

CUresult cuInit(unsigned flags) {
  LOCKED;
  CHECK(flags == 0);
  if (const long status = setting("STANDIN_INIT_STATUS", CUDA_SUCCESS)) return CUresult(status);
  if (started_by == 0) started_by = getpid();
  return started_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int* version) {
  *version = setting("STANDIN_DRIVER_VERSION", CUDA_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  if (started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  *count = kDevices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  CHECK(started_by == getpid());
  CHECK(0 <= ordinal && ordinal < kDevices);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  strncpy(name, "Stand-in GPU", length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const std::map<CUdevice_attribute, long> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, setting("STANDIN_MAJOR", 9)},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device == 0}};
  CHECK(known.contains(attribute));
  *value = known.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  *can = device != peer;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  LOCKED;
  *context = reinterpret_cast<CUcontext>(uintptr_t(0x1000 + device));
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  CHECK(0 <= device_of(context) && device_of(context) < kDevices);
  contexts.push_back(device_of(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  CHECK(!contexts.empty());
  if (context) *context = reinterpret_cast<CUcontext>(uintptr_t(0x1000 + contexts.back()));
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  IN_CONTEXT;
  CHECK(flags == 0 && device_of(peer) != current_device());
  bool& enabled = driver().peers[current_device()][device_of(peer)];
  if (enabled) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  enabled = true;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  IN_CONTEXT;
  *free = kTotal - in_use();
  *total = kTotal;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t nbytes) {
  IN_CONTEXT;
  CHECK(nbytes > 0);
  return allocate(address, nbytes, Kind::Device);
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  return release(address, Kind::Device);
}

CUresult cuMemHostAlloc(void** address, size_t nbytes, unsigned flags) {
  IN_CONTEXT;
  CHECK(nbytes > 0 && flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
  CUdeviceptr result = 0;
  const CUresult status = allocate(&result, nbytes, Kind::Pinned);
  *address = reinterpret_cast<void*>(result);
  return status;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned flags) {
  IN_CONTEXT;
  const Block* block = block_at(*address = uintptr_t(host), 1);
  CHECK(flags == 0 && block && block->kind == Kind::Pinned);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  IN_CONTEXT;
  return release(uintptr_t(address), Kind::Pinned);
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  CHECK(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  static CUmemGenericAllocationHandle last = 0;
  IN_CONTEXT;
  CHECK(nbytes > 0 && nbytes % kGranularity == 0 && flags == 0);
  CHECK(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  CHECK(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  CHECK(properties->location.id == current_device());
  if (nbytes > kTotal - in_use()) return CUDA_ERROR_OUT_OF_MEMORY;
  physical[*handle = ++last] = nbytes;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  IN_CONTEXT;
  CHECK(physical.erase(handle) == 1);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
  IN_CONTEXT;
  CHECK(nbytes % kGranularity == 0 && alignment == 0 && wanted == 0 && flags == 0);
  return allocate(address, nbytes, Kind::Reserved);
}

CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  IN_CONTEXT;
  Block* block = block_at(address, nbytes);
  CHECK(block && !block->mapped && offset == 0 && flags == 0);
  CHECK(physical.contains(handle) && physical[handle] == nbytes);
  block->mapped = true;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t nbytes, const CUmemAccessDesc* access,
                        size_t count) {
  IN_CONTEXT;
  Block* block = block_at(address, nbytes);
  CHECK(block && block->kind == Kind::Reserved && block->mapped && block->nbytes == nbytes);
  CHECK(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  CHECK(access->location.id == block->device && access->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE);
  block->protection = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : kReadWrite;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) {
  IN_CONTEXT;
  Block* block = block_at(address, nbytes);
  CHECK(block && block->kind == Kind::Reserved && block->mapped && block->nbytes == nbytes);
  block->mapped = false;
  block->protection = PROT_NONE;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t nbytes) {
  IN_CONTEXT;
  const Block* block = block_at(address, nbytes);
  CHECK(block && !block->mapped && block->nbytes == nbytes);
  return release(address, Kind::Reserved);
}

}  // extern "C"

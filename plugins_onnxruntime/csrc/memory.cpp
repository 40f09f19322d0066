#include "memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "values.h"

namespace ortcore::bridge {
namespace {

struct View final : Buffer {
  View(std::shared_ptr<Buffer> parent, size_t start, size_t size)
      : Buffer(*parent), whole(std::move(parent)) {
    offset += start;
    nbytes = size;
    if (address) address += start;
    if (host) host += start;
    borrowed = true;
  }

  std::shared_ptr<Buffer> whole;
};

OrtMemoryInfo* create_info(py::handle exported) {
  const auto kind = exported.attr("kind").cast<std::string>();
  return get<OrtMemoryInfo*>(
      api.CreateMemoryInfo_V2, exported.attr("name").cast<std::string>().c_str(),
      exported.attr("device_type").cast<std::string>() == "npu" ? ort::kNpu : ort::kGpu,
      exported.attr("vendor_id").cast<uint32_t>(), exported.attr("device_id").cast<int32_t>(),
      kind == "host_accessible" ? ort::kHostAccessibleMemory : ort::kDefaultMemory,
      /*alignment=*/size_t{0},
      kind == "read_only" ? ort::kReadOnlyAllocator : ort::kDeviceAllocator);
}

struct Allocator final : ort::Allocator {
  explicit Allocator(std::shared_ptr<Memory> source) : memory(std::move(source)) {
    // The interface has no status here. Like onnxruntime's own allocators, this throws.
    Alloc = Reserve = [](ort::Allocator* self, size_t nbytes) {
      return static_cast<Allocator*>(self)->memory->allocate(nbytes);
    };
    Free = [](ort::Allocator* self, void* pointer) {
      if (interpreter_is_running()) static_cast<Allocator*>(self)->memory->free(pointer);
    };
    Info = [](const ort::Allocator* self) {
      return static_cast<const Allocator*>(self)->memory->info();
    };
  }

  std::shared_ptr<Memory> memory;
};

struct DataTransfer final : ort::DataTransfer {
  explicit DataTransfer(std::shared_ptr<const Memories> all) : memories(std::move(all)) {
    Release = [](ort::DataTransfer* self) {
      if (interpreter_is_running()) delete static_cast<DataTransfer*>(self);
    };
    CanCopy = [](const ort::DataTransfer* self, const OrtMemoryDevice* source,
                 const OrtMemoryDevice* target) {
      const Memories& ours = *static_cast<const DataTransfer*>(self)->memories;
      return ours.has(source) ? ours.has(target) || host_can_address(target)
                              : ours.has(target) && host_can_address(source);
    };
    CopyTensors = [](ort::DataTransfer* self, const OrtValue** sources, OrtValue** targets,
                     OrtSyncStream**, size_t count) {
      const Memories& ours = *static_cast<DataTransfer*>(self)->memories;
      return call_python([&] {
        for (size_t index = 0; index < count; ++index) {
          // After a run has written straight into a bound host-accessible output, onnxruntime still
          // asks for that output to be copied to itself.
          if (share_memory(sources[index], targets[index])) continue;
          held(ours.copy)(view_tensor(sources[index], ours), view_tensor(targets[index], ours));
        }
      });
    };
  }

  std::shared_ptr<const Memories> memories;
};

}  // namespace

// onnxruntime knows memory only by pointers, and packs several tensors into one allocation. Where
// a device has no addresses, as in WebGPU, the allocation is a range of inaccessible host pages,
// and each pointer into it gets a buffer of its own when it is first used.
struct Memory::Allocation {
  ~Allocation() {
    if (pages) munmap(pages, nbytes);
  }

  size_t nbytes = 0;
  std::shared_ptr<Buffer> whole;
  void* pages = nullptr;
  std::map<size_t, std::shared_ptr<Buffer>> by_offset;
};

bool host_can_address(const OrtMemoryDevice* device) {
  return api.MemoryDevice_GetDeviceType(device) == ort::kCpu ||
         api.MemoryDevice_GetMemoryType(device) == ort::kHostAccessibleMemory;
}

Memory::Memory(py::handle exported)
    : info_(create_info(exported), api.ReleaseMemoryInfo),
      record_(hold(exported.attr("record"))),
      arena_(exported.attr("arena").cast<std::shared_ptr<BufferSource>>()),
      has_addresses_(exported.attr("has_addresses").cast<bool>()),
      host_accessible_(exported.attr("kind").cast<std::string>() == "host_accessible") {}

// Alignment is part of a device's identity to onnxruntime, but not of what the memory is.
bool Memory::is_on(const OrtMemoryDevice* device) const {
  const OrtMemoryDevice* own = api.MemoryInfo_GetMemoryDevice(info());
  const auto agree = [&](auto property) { return property(own) == property(device); };
  return agree(api.MemoryDevice_GetDeviceType) && agree(api.MemoryDevice_GetMemoryType) &&
         agree(api.MemoryDevice_GetVendorId) && agree(api.MemoryDevice_GetDeviceId);
}

void* Memory::allocate(size_t nbytes) {
  if (!nbytes) return nullptr;
  if (!interpreter_is_running()) throw std::bad_alloc();
  auto allocation = std::make_shared<Allocation>();
  allocation->nbytes = nbytes;
  void* pointer;
  if (has_addresses_) {
    allocation->whole = arena_->allocate(nbytes, Lifetime::Lasting, kNoStream);
    const Buffer& whole = *allocation->whole;
    pointer = host_accessible_ ? whole.host : reinterpret_cast<void*>(whole.address);
    if (!pointer) throw Error(ErrorKind::Fail, "The provider's allocator gave no address.");
  } else {
    pointer = mmap(nullptr, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pointer == MAP_FAILED) throw std::bad_alloc();
    allocation->pages = pointer;
  }
  const std::lock_guard lock(mutex_);
  allocations_.emplace(reinterpret_cast<uintptr_t>(pointer), std::move(allocation));
  return pointer;
}

void Memory::free(void* pointer) {
  decltype(allocations_)::node_type dropped;
  const std::lock_guard lock(mutex_);
  dropped = allocations_.extract(reinterpret_cast<uintptr_t>(pointer));
}

std::shared_ptr<Buffer> Memory::find(uintptr_t address, size_t nbytes) {
  std::shared_ptr<Allocation> allocation;
  std::shared_ptr<Buffer> buffer, outgrown;
  std::unique_lock lock(mutex_);
  auto entry = allocations_.upper_bound(address);
  if (entry == allocations_.begin()) return nullptr;
  allocation = (--entry)->second;
  const size_t offset = address - entry->first;
  if (offset + nbytes > allocation->nbytes) return nullptr;
  if (allocation->whole) return std::make_shared<View>(allocation->whole, offset, nbytes);

  buffer = allocation->by_offset[offset];
  if (!buffer || buffer->nbytes < nbytes) {
    lock.unlock();
    buffer = arena_->allocate(nbytes, Lifetime::Lasting, kNoStream);
    lock.lock();
    outgrown = std::exchange(allocation->by_offset[offset], buffer);
  }
  return std::make_shared<View>(buffer, 0, nbytes);
}

std::shared_ptr<Buffer> Memory::borrow(uintptr_t address, size_t nbytes) const {
  if (!has_addresses_) {
    throw Error(ErrorKind::InvalidArgument,
                "This device's memory has no addresses, so a tensor on it must come from the "
                "device's own allocator, and not from a pointer.");
  }
  auto buffer = borrow_host(host_accessible_ ? reinterpret_cast<void*>(address) : nullptr, nbytes);
  buffer->address = address;
  buffer->memory = record_;
  return buffer;
}

bool Memories::has(const OrtMemoryDevice* device) const {
  return std::ranges::any_of(all, [&](const auto& memory) { return memory->is_on(device); });
}

std::shared_ptr<Buffer> Memories::buffer_of(const OrtValue* value, size_t nbytes) const {
  if (!nbytes) return borrow_host(nullptr, 0);
  const void* data = get<const void*>(api.GetTensorData, value);
  const auto address = reinterpret_cast<uintptr_t>(data);
  const OrtMemoryDevice* device = api.Value_GetMemoryDevice(value);
  const Memory* first = nullptr;  // Default and read-only memory are one device to onnxruntime.
  for (const auto& memory : all) {
    if (!memory->is_on(device)) continue;
    if (auto buffer = memory->find(address, nbytes)) return buffer;
    if (!first) first = memory.get();
  }
  if (first) return first->borrow(address, nbytes);
  if (host_can_address(device)) return borrow_host(data, nbytes);
  throw Error(ErrorKind::InvalidArgument,
              "A tensor is in the memory of another provider's device.");
}

ort::Allocator* create_allocator(std::shared_ptr<Memory> memory) {
  return new Allocator(std::move(memory));
}

void release_allocator(ort::Allocator* allocator) {
  if (interpreter_is_running()) delete static_cast<Allocator*>(allocator);
}

ort::DataTransfer* create_data_transfer(std::shared_ptr<const Memories> memories) {
  return new DataTransfer(std::move(memories));
}

}  // namespace ortcore::bridge

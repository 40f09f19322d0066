// A provider's memories as onnxruntime sees them: allocators that return pointers, and copies.
#pragma once

#include <mutex>

#include "api.h"

namespace ortcore::bridge {

bool host_can_address(const OrtMemoryDevice* device);

// One kind of memory of one device, made from Python's `ExportedMemory`.
class Memory {
 public:
  explicit Memory(py::handle exported);

  const OrtMemoryInfo* info() const { return info_.get(); }
  bool is_on(const OrtMemoryDevice* device) const;

  // These three take the GIL only if the arena has to grow or shrink.
  void* allocate(size_t nbytes);
  void free(void* pointer);
  // Returns the buffer that a pointer stands for, or null if this memory did not allocate it.
  std::shared_ptr<Buffer> find(uintptr_t address, size_t nbytes);

  // Describes memory of this kind that somebody else allocated, such as a bound torch tensor.
  std::shared_ptr<Buffer> borrow(uintptr_t address, size_t nbytes) const;

 private:
  struct Allocation;

  Owned<OrtMemoryInfo> info_;
  Opaque record_;  // For `Buffer::memory`.
  std::shared_ptr<BufferSource> arena_;
  bool has_addresses_;
  bool host_accessible_;
  std::mutex mutex_;  // Never held while a buffer is allocated or dropped, which may take the GIL.
  std::map<uintptr_t, std::shared_ptr<Allocation>> allocations_;
};

// The memories of all of a provider's devices. Allocators and sessions share it with the factory,
// so that a value that outlives the library's registration can still be freed.
struct Memories {
  std::vector<std::shared_ptr<Memory>> all;
  Opaque copy;  // A Python function of a source and a target tensor.

  bool has(const OrtMemoryDevice* device) const;
  // Returns a view of the bytes of one of onnxruntime's tensors, wherever they are.
  std::shared_ptr<Buffer> buffer_of(const OrtValue* value, size_t nbytes) const;
};

ort::Allocator* create_allocator(std::shared_ptr<Memory> memory);
void release_allocator(ort::Allocator* allocator);
ort::DataTransfer* create_data_transfer(std::shared_ptr<const Memories> memories);

}  // namespace ortcore::bridge

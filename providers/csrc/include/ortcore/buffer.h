// A reference-counted range of some device's memory, and where such ranges come from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ortcore {

// An object that native code keeps alive but never looks into; in practice, a Python object.
// Copying one needs no GIL. Dropping the last copy takes the GIL, so do that with no lock held.
using Opaque = std::shared_ptr<void>;

// Every value, view, capsule and binding holds its buffer through one std::shared_ptr count.
struct Buffer {
  virtual ~Buffer() = default;

  Opaque handle;      // What the allocator returned for the block that this range lies in.
  size_t offset = 0;  // From the start of that block.
  size_t nbytes = 0;
  uintptr_t address = 0;      // The device's address of the first byte, or zero.
  std::byte* host = nullptr;  // The host's address of the first byte, or null.
  bool read_only = false;
  bool borrowed = false;  // The bytes belong to the caller or to another buffer.
  Opaque memory;          // The core's record of the memory; null for ordinary host memory.
  Opaque owner;           // What keeps borrowed bytes alive. For strings, the array of them.
};

// Names one run's work on one stream; see `BufferSource::allocate`.
using StreamTag = uint64_t;
inline constexpr StreamTag kNoStream = 0;

// Results that a caller may keep come from other blocks than workspace, so they never pin it.
enum class Lifetime { Workspace, Lasting };

// Safe to call from several threads and without the GIL. It may take the GIL to grow, so never
// call it, or drop its buffers, on a thread that the GIL's holder could be waiting for.
class __attribute__((visibility("default"))) BufferSource {
 public:
  virtual ~BufferSource() = default;

  // Returns uninitialised bytes, or throws ErrorKind::OutOfMemory. A buffer dropped while its
  // `stream` is still open is reused only by work on that stream.
  virtual std::shared_ptr<Buffer> allocate(size_t nbytes, Lifetime lifetime, StreamTag stream) = 0;
};

}  // namespace ortcore

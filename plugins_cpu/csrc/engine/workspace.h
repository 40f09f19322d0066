// The memory behind one run's slots.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "ortcore/buffer.h"

namespace ortcore::cpu {

// Bytes, or an object, that slots share. It belongs to one run, so its count is not atomic.
struct Storage {
  enum class Kind : uint8_t {
    Inline,  // Shape arithmetic fits in `own`, and never reaches the arena.
    Small,   // A power-of-two piece of a chunk.
    Large,   // `buffer`, which is workspace.
    Input,   // `buffer`, which the caller may be given back.
    Output,  // `buffer`, which is where the partition's output `index` goes.
    Object,  // `object`.
  };

  bool is_sole_workspace() const { return kind <= Kind::Large && users == 1; }

  alignas(64) std::byte own[128];
  std::byte* bytes = nullptr;
  Kind kind = Kind::Inline;
  int users = 0;
  int index = 0;  // For a small piece, its size class.
  std::shared_ptr<Buffer> buffer;
  Opaque object;
};

// Keeps what a run frees and hands out the most recently freed first, while that is still in the
// cache. Everything goes back to the arena when the run ends, so idle sessions hold no workspace.
class Workspace {
 public:
  void open(BufferSource& arena) { arena_ = &arena; }
  // Every storage must have been released.
  void close();

  // Each returns a storage whose reference count is one.
  Storage* allocate(size_t nbytes);
  Storage* adopt(Storage::Kind kind, std::shared_ptr<Buffer> buffer, int index = 0);
  Storage* adopt(Opaque object);

  void release(Storage* storage) {
    if (--storage->users == 0) recycle(storage);
  }

  // Returns the owner that keeps a storage's bytes mapped, for an array that may outlive the run.
  Opaque keeper(const Storage& storage) const;

 private:
  static constexpr size_t kSmallestPiece = 256;
  static constexpr int kSizeClasses = 7;
  static constexpr size_t kLargestPiece = kSmallestPiece << (kSizeClasses - 1);
  static constexpr size_t kChunk = 4 * kLargestPiece;
  // Below this size, keeping idle blocks costs less than asking the arena for them again.
  static constexpr size_t kAlwaysKept = 1 << 20;

  Storage* fresh(Storage::Kind kind);
  Storage* allocate_small(size_t nbytes);
  Storage* allocate_large(size_t nbytes);
  void recycle(Storage* storage);
  void retire(Storage* storage);

  BufferSource* arena_ = nullptr;
  std::shared_ptr<std::deque<Storage>> records_ = std::make_shared<std::deque<Storage>>();
  std::vector<Storage*> spare_;  // Records that hold nothing.
  std::array<std::vector<Storage*>, kSizeClasses> idle_small_;
  std::vector<Storage*> idle_large_;  // Oldest first.
  std::vector<std::shared_ptr<Buffer>> chunks_;
  size_t chunk_left_ = 0;
  size_t live_nbytes_ = 0, idle_nbytes_ = 0, peak_nbytes_ = 0;  // Of large blocks.
};

}  // namespace ortcore::cpu

// Pools a plugin's raw blocks: best fit, with coalescing where blocks may be split.
#pragma once

#include <limits>
#include <list>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ortcore/buffer.h"

namespace ortcore {

inline constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

struct RawBlock {
  Opaque handle;
  uintptr_t address = 0;
  std::byte* host = nullptr;
  size_t offset = 0;  // How far both addresses are from the start of the handle's block.
};

// A plugin's allocator. It may be Python, so the arena never calls it with a lock held.
struct RawAllocator {
  virtual ~RawAllocator() = default;
  virtual RawBlock allocate(size_t nbytes) = 0;
  virtual void free(const RawBlock& block) noexcept = 0;
  virtual bool seal(const RawBlock& block) = 0;
  virtual void empty_cache() = 0;

  size_t alignment = 64;
  size_t max_nbytes = kUnlimited;
  bool splittable = true;
};

// The fields are explained in Python's `ArenaConfig`.
struct ArenaConfig {
  size_t limit = kUnlimited;
  bool exact = false;
  size_t first_block_nbytes = size_t{1} << 20;
  size_t max_growth_nbytes = size_t{1} << 30;
  size_t max_dead_nbytes = size_t{128} << 20;
  bool pooled = true;
};

// Shared by every arena over one memory. Read it through `snapshot`.
struct Statistics {
  size_t bytes_in_use = 0;
  size_t bytes_reserved = 0;
  size_t peak_bytes = 0;
  size_t allocations = 0;
  size_t raw_allocations = 0;

  Statistics snapshot() const;
};

class Arena final : public BufferSource, public std::enable_shared_from_this<Arena> {
 public:
  Arena(std::unique_ptr<RawAllocator> allocator, ArenaConfig config,
        std::shared_ptr<Statistics> statistics, Opaque memory, std::string name);
  ~Arena() override;

  std::shared_ptr<Buffer> allocate(size_t nbytes, Lifetime lifetime, StreamTag stream) override;

  StreamTag open_stream();
  void close_stream(StreamTag stream);

  // Frees every block that holds no buffer.
  void shrink();
  // While this is off, a block is freed as soon as it holds no buffer.
  void keep_idle_blocks(bool keep);
  // Seals every block and refuses to allocate again. Returns whether the seal is enforced.
  bool seal();

 private:
  struct Block;
  struct Lease;

  // A free or leased range of a block. A block's chunks tile it, in order.
  struct Chunk {
    Block* block;
    size_t offset;
    size_t nbytes;
    StreamTag stream = kNoStream;  // The stream whose queued work may still use it.
    bool free = false;
  };
  using ChunkRef = std::list<Chunk>::iterator;

  struct Block {
    RawBlock raw;
    size_t nbytes;
    Lifetime lifetime;
    size_t serial;  // Breaks ties, so that placement does not depend on addresses.
    std::list<Chunk> chunks;
  };
  using Blocks = std::list<Block>;

  // Sorted so that the best fit for a stream and lifetime is one `lower_bound` away.
  struct FreeEntry {
    std::tuple<StreamTag, Lifetime, size_t /* nbytes */, size_t /* serial */, size_t> key;
    ChunkRef chunk;
    bool operator<(const FreeEntry& other) const { return key < other.key; }
  };

  // These need the lock.
  static FreeEntry entry_for(ChunkRef chunk);
  const FreeEntry* best_fit(size_t nbytes, Lifetime lifetime, StreamTag stream) const;
  void lease(ChunkRef chunk, size_t rounded, StreamTag stream, Lease& buffer);
  void make_free(ChunkRef chunk);
  Blocks take_idle_blocks(size_t smaller_than = kUnlimited);
  Blocks take_unwanted_blocks();
  size_t next_block_nbytes(size_t rounded) const;

  // These take it.
  bool try_reuse(size_t rounded, Lifetime lifetime, StreamTag stream, Lease& buffer);
  void grow(size_t rounded, Lifetime lifetime, StreamTag stream, Lease& buffer);
  bool try_grow(size_t nbytes, size_t rounded, Lifetime lifetime, StreamTag stream, Lease& buffer,
                std::string& failure);
  void release(Lease& buffer) noexcept;
  [[noreturn]] void refuse(size_t nbytes, const std::string& cause) const;

  void free_blocks(Blocks blocks) noexcept;

  const std::unique_ptr<RawAllocator> allocator_;
  const ArenaConfig config_;
  const std::shared_ptr<Statistics> statistics_;
  const Opaque memory_;
  const std::string name_;
  const bool splits_;

  Blocks blocks_;
  std::set<FreeEntry> free_;
  std::set<StreamTag> open_streams_;
  StreamTag last_stream_ = kNoStream;
  size_t last_serial_ = 0;
  size_t growth_nbytes_;
  size_t reserved_ = 0;  // Includes blocks that are still being allocated.
  size_t in_use_ = 0;
  size_t peak_ = 0;
  bool keep_idle_;
  bool sealed_ = false;
};

}  // namespace ortcore

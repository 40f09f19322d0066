#include "arena.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <bit>
#include <mutex>

#include "ortcore/error.h"

namespace ortcore {
namespace {

// Past any real memory, and far enough from SIZE_MAX that rounding and doubling cannot overflow.
constexpr size_t kLargestRequest = size_t{1} << 60;

// All arenas share one lock. It is held for tens of nanoseconds, and a single lock can be held
// across fork, so that the child never inherits an arena in the middle of a change.
std::mutex& arena_mutex() {
  static std::mutex* mutex = [] {
    pthread_atfork([] { arena_mutex().lock(); }, [] { arena_mutex().unlock(); },
                   [] { arena_mutex().unlock(); });
    return new std::mutex;  // Never destroyed: buffers may be dropped during exit.
  }();
  return *mutex;
}

size_t round_up(size_t nbytes, size_t unit) { return (nbytes + unit - 1) / unit * unit; }

// Lets AddressSanitizer see into the pool. These do nothing in other builds.
void poison([[maybe_unused]] const RawBlock& block, [[maybe_unused]] size_t offset,
            [[maybe_unused]] size_t nbytes) {
  if (block.host) {
    ASAN_POISON_MEMORY_REGION(block.host + offset, nbytes);
  }
}

void unpoison([[maybe_unused]] const RawBlock& block, [[maybe_unused]] size_t offset,
              [[maybe_unused]] size_t nbytes) {
  if (block.host) {
    ASAN_UNPOISON_MEMORY_REGION(block.host + offset, nbytes);
  }
}

}  // namespace

Statistics Statistics::snapshot() const {
  std::lock_guard lock(arena_mutex());
  return *this;
}

struct Arena::Lease final : Buffer {
  std::shared_ptr<Arena> arena;  // Null until a chunk is leased.
  ChunkRef chunk;

  ~Lease() override {
    if (arena) arena->release(*this);
  }
};

Arena::Arena(std::unique_ptr<RawAllocator> allocator, ArenaConfig config,
             std::shared_ptr<Statistics> statistics, Opaque memory, std::string name)
    : allocator_(std::move(allocator)),
      config_(config),
      statistics_(std::move(statistics)),
      memory_(std::move(memory)),
      name_(std::move(name)),
      splits_(allocator_->splittable && config.pooled),
      growth_nbytes_(config.first_block_nbytes),
      keep_idle_(config.pooled) {}

Arena::~Arena() {
  {
    std::lock_guard lock(arena_mutex());
    statistics_->bytes_reserved -= reserved_;
  }
  free_blocks(std::move(blocks_));
}

std::shared_ptr<Buffer> Arena::allocate(size_t nbytes, Lifetime lifetime, StreamTag stream) {
  auto buffer = std::make_shared<Lease>();
  buffer->memory = memory_;
  if (nbytes == 0) return buffer;
  if (nbytes > kLargestRequest) refuse(nbytes, "no memory is that large");
  buffer->nbytes = nbytes;
  const size_t rounded = round_up(nbytes, allocator_->alignment);
  if (!try_reuse(rounded, lifetime, stream, *buffer)) grow(rounded, lifetime, stream, *buffer);
  return buffer;
}

bool Arena::try_reuse(size_t rounded, Lifetime lifetime, StreamTag stream, Lease& buffer) {
  std::lock_guard lock(arena_mutex());
  if (sealed_) throw Error(ErrorKind::Fail, "Cannot allocate in " + name_ + ": it is sealed.");
  const FreeEntry* fit = best_fit(rounded, lifetime, kNoStream);
  if (const FreeEntry* own = stream ? best_fit(rounded, lifetime, stream) : nullptr) {
    if (!fit || own->chunk->nbytes <= fit->chunk->nbytes) fit = own;
  }
  if (!fit) return false;
  const ChunkRef chunk = fit->chunk;
  free_.erase(entry_for(chunk));
  lease(chunk, rounded, stream, buffer);
  return true;
}

Arena::FreeEntry Arena::entry_for(ChunkRef chunk) {
  const Block& block = *chunk->block;
  return {{chunk->stream, block.lifetime, chunk->nbytes, block.serial, chunk->offset}, chunk};
}

const Arena::FreeEntry* Arena::best_fit(size_t nbytes, Lifetime lifetime, StreamTag stream) const {
  if (!config_.pooled) return nullptr;
  const auto found = free_.lower_bound({{stream, lifetime, nbytes, 0, 0}, {}});
  if (found == free_.end()) return nullptr;
  const Chunk& chunk = *found->chunk;
  if (chunk.stream != stream || chunk.block->lifetime != lifetime) return nullptr;
  const bool wasteful = chunk.nbytes - nbytes > std::min(nbytes, config_.max_dead_nbytes);
  return !splits_ && wasteful ? nullptr : &*found;
}

void Arena::lease(ChunkRef chunk, size_t rounded, StreamTag stream, Lease& buffer) {
  Block& block = *chunk->block;
  if (splits_ && chunk->nbytes > rounded) {
    const Chunk rest{&block, chunk->offset + rounded, chunk->nbytes - rounded, chunk->stream, true};
    free_.insert(entry_for(block.chunks.insert(std::next(chunk), rest)));
    chunk->nbytes = rounded;
  }
  chunk->free = false;
  chunk->stream = stream;
  unpoison(block.raw, chunk->offset, buffer.nbytes);

  buffer.arena = shared_from_this();
  buffer.chunk = chunk;
  buffer.handle = block.raw.handle;
  buffer.offset = block.raw.offset + chunk->offset;
  buffer.address = block.raw.address ? block.raw.address + chunk->offset : 0;
  buffer.host = block.raw.host ? block.raw.host + chunk->offset : nullptr;

  in_use_ += buffer.nbytes;
  peak_ = std::max(peak_, in_use_);
  statistics_->allocations += 1;
  statistics_->bytes_in_use += buffer.nbytes;
  statistics_->peak_bytes = std::max(statistics_->peak_bytes, statistics_->bytes_in_use);
}

// A chunk absorbs free neighbours that its own stream may use. They take its tag, which keeps
// them from other streams only until this one closes.
void Arena::make_free(ChunkRef chunk) {
  std::list<Chunk>& chunks = chunk->block->chunks;
  if (!open_streams_.contains(chunk->stream)) {
    chunk->stream = kNoStream;
    poison(chunk->block->raw, chunk->offset, chunk->nbytes);
  }
  const auto absorb = [&](ChunkRef neighbour) {
    if (!neighbour->free) return false;
    if (neighbour->stream != kNoStream && neighbour->stream != chunk->stream) return false;
    free_.erase(entry_for(neighbour));
    chunk->offset = std::min(chunk->offset, neighbour->offset);
    chunk->nbytes += neighbour->nbytes;
    chunks.erase(neighbour);
    return true;
  };
  while (std::next(chunk) != chunks.end() && absorb(std::next(chunk))) continue;
  while (chunk != chunks.begin() && absorb(std::prev(chunk))) continue;
  chunk->free = true;
  free_.insert(entry_for(chunk));
}

void Arena::release(Lease& buffer) noexcept {
  Blocks unwanted;
  {
    std::lock_guard lock(arena_mutex());
    in_use_ -= buffer.nbytes;
    statistics_->bytes_in_use -= buffer.nbytes;
    make_free(buffer.chunk);
    if (buffer.chunk->block->chunks.size() == 1) unwanted = take_unwanted_blocks();
  }
  free_blocks(std::move(unwanted));
}

StreamTag Arena::open_stream() {
  std::lock_guard lock(arena_mutex());
  open_streams_.insert(++last_stream_);
  return last_stream_;
}

void Arena::close_stream(StreamTag stream) {
  Blocks unwanted;
  {
    std::lock_guard lock(arena_mutex());
    if (!open_streams_.erase(stream)) return;
    const FreeEntry first{{stream, Lifetime::Workspace, 0, 0, 0}, {}};
    for (auto entry = free_.lower_bound(first);
         entry != free_.end() && entry->chunk->stream == stream; entry = free_.lower_bound(first)) {
      const ChunkRef chunk = entry->chunk;
      free_.erase(entry);
      make_free(chunk);
    }
    unwanted = take_unwanted_blocks();
  }
  free_blocks(std::move(unwanted));
}

size_t Arena::next_block_nbytes(size_t rounded) const {
  if (!splits_ || config_.exact) return rounded;
  // A block holds either results or workspace. Under a limit, one that took all the room would
  // leave none for the other kind.
  const size_t spare = (config_.limit - std::min(config_.limit, reserved_)) / 4;
  const size_t wanted = std::min({std::max(growth_nbytes_, std::bit_ceil(rounded)),
                                  config_.max_growth_nbytes, allocator_->max_nbytes, spare});
  return std::max(rounded, wanted / allocator_->alignment * allocator_->alignment);
}

void Arena::grow(size_t rounded, Lifetime lifetime, StreamTag stream, Lease& buffer) {
  if (rounded > allocator_->max_nbytes) {
    refuse(buffer.nbytes,
           "the device's largest block is " + std::to_string(allocator_->max_nbytes) + " bytes");
  }
  Blocks outgrown;
  size_t nbytes;
  {
    std::lock_guard lock(arena_mutex());
    // Ever larger requests would otherwise leave a trail of blocks that are too small for them.
    if (reserved_ / 2 > std::max(peak_, config_.first_block_nbytes)) {
      outgrown = take_idle_blocks(rounded);
    }
    nbytes = next_block_nbytes(rounded);
  }
  free_blocks(std::move(outgrown));

  std::string failure;
  if (try_grow(nbytes, rounded, lifetime, stream, buffer, failure)) return;
  shrink();
  if (try_grow(rounded, rounded, lifetime, stream, buffer, failure)) return;
  // Sharing a block between lifetimes may pin it, which is better than failing while it has room.
  for (const Lifetime any : {Lifetime::Workspace, Lifetime::Lasting}) {
    if (try_reuse(rounded, any, stream, buffer)) return;
  }
  refuse(buffer.nbytes, failure);
}

bool Arena::try_grow(size_t nbytes, size_t rounded, Lifetime lifetime, StreamTag stream,
                     Lease& buffer, std::string& failure) {
  {
    std::lock_guard lock(arena_mutex());
    if (nbytes > config_.limit - reserved_) {
      failure = "the limit is " + std::to_string(config_.limit) + " bytes";
      return false;
    }
    reserved_ += nbytes;
  }
  const auto cancel = [&] {
    std::lock_guard lock(arena_mutex());
    reserved_ -= nbytes;
  };
  RawBlock raw;
  try {
    raw = allocator_->allocate(nbytes);
  } catch (const Error& error) {
    cancel();
    if (error.kind() != ErrorKind::OutOfMemory) throw;
    failure = error.what();
    return false;
  } catch (...) {
    cancel();
    throw;
  }
  poison(raw, 0, nbytes);

  std::lock_guard lock(arena_mutex());
  Block& block = blocks_.emplace_back(Block{std::move(raw), nbytes, lifetime, ++last_serial_, {}});
  block.chunks.push_back({&block, 0, nbytes});
  growth_nbytes_ = 2 * std::min({growth_nbytes_, config_.max_growth_nbytes, kLargestRequest});
  statistics_->bytes_reserved += nbytes;
  statistics_->raw_allocations += 1;
  lease(block.chunks.begin(), rounded, stream, buffer);
  return true;
}

void Arena::refuse(size_t nbytes, const std::string& cause) const {
  std::lock_guard lock(arena_mutex());
  throw Error(ErrorKind::OutOfMemory, "Out of " + name_ + ": wanted " + std::to_string(nbytes) +
                                          " bytes with " + std::to_string(in_use_) +
                                          " in use, and " + cause +
                                          (cause.ends_with('.') ? "" : "."));
}

Arena::Blocks Arena::take_idle_blocks(size_t smaller_than) {
  Blocks idle;
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto block = next++;
    const ChunkRef chunk = block->chunks.begin();
    if (block->chunks.size() > 1 || !chunk->free || chunk->stream != kNoStream) continue;
    if (block->nbytes >= smaller_than) continue;
    free_.erase(entry_for(chunk));
    reserved_ -= block->nbytes;
    statistics_->bytes_reserved -= block->nbytes;
    idle.splice(idle.end(), blocks_, block);
  }
  if (blocks_.empty()) growth_nbytes_ = config_.first_block_nbytes;
  return idle;
}

Arena::Blocks Arena::take_unwanted_blocks() {
  return keep_idle_ && !sealed_ ? Blocks() : take_idle_blocks();
}

void Arena::free_blocks(Blocks blocks) noexcept {
  for (const Block& block : blocks) {
    unpoison(block.raw, 0, block.nbytes);
    allocator_->free(block.raw);
  }
}

void Arena::shrink() {
  Blocks idle;
  {
    std::lock_guard lock(arena_mutex());
    idle = take_idle_blocks();
    growth_nbytes_ = config_.first_block_nbytes;
  }
  free_blocks(std::move(idle));
  allocator_->empty_cache();
}

void Arena::keep_idle_blocks(bool keep) {
  std::lock_guard lock(arena_mutex());
  keep_idle_ = keep && config_.pooled;
}

bool Arena::seal() {
  Blocks idle;
  std::vector<RawBlock> filled;
  {
    std::lock_guard lock(arena_mutex());
    sealed_ = true;
    idle = take_idle_blocks();
    for (const Block& block : blocks_) filled.push_back(block.raw);
  }
  free_blocks(std::move(idle));
  bool enforced = true;
  for (const RawBlock& block : filled) enforced &= allocator_->seal(block);
  return enforced;
}

}  // namespace ortcore

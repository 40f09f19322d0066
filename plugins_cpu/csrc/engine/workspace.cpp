#include "engine/workspace.h"

#include <algorithm>
#include <bit>

namespace ortcore::cpu {

using Kind = Storage::Kind;

// AddressSanitizer sees the arena's bounds but not ours, so there each tensor is its own buffer.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExact = true;
#else
constexpr bool kExact = false;
#endif

void Workspace::close() {
  for (Storage* storage : idle_large_) retire(storage);
  idle_large_.clear();
  if (!chunks_.empty()) {
    for (auto& pieces : idle_small_) {
      for (Storage* storage : pieces) retire(storage);
      pieces.clear();
    }
    chunks_.clear();
  }
  chunk_left_ = live_nbytes_ = idle_nbytes_ = peak_nbytes_ = 0;
}

Storage* Workspace::fresh(Kind kind) {
  if (spare_.empty()) spare_.push_back(&records_->emplace_back());
  Storage* storage = spare_.back();
  spare_.pop_back();
  storage->kind = kind;
  storage->users = 1;
  storage->bytes = storage->own;
  return storage;
}

Storage* Workspace::adopt(Kind kind, std::shared_ptr<Buffer> buffer, int index) {
  Storage* storage = fresh(kind);
  if (buffer->host) storage->bytes = buffer->host;
  storage->buffer = std::move(buffer);
  storage->index = index;
  return storage;
}

Storage* Workspace::adopt(Opaque object) {
  Storage* storage = fresh(Kind::Object);
  storage->object = std::move(object);
  return storage;
}

Storage* Workspace::allocate(size_t nbytes) {
  if (kExact) return adopt(Kind::Large, arena_->allocate(nbytes, Lifetime::Workspace, kNoStream));
  if (nbytes <= sizeof(Storage::own)) return fresh(Kind::Inline);
  return nbytes <= kLargestPiece ? allocate_small(nbytes) : allocate_large(nbytes);
}

Storage* Workspace::allocate_small(size_t nbytes) {
  const int size_class = std::bit_width((nbytes - 1) / kSmallestPiece);
  if (auto& idle = idle_small_[size_class]; !idle.empty()) {
    Storage* storage = idle.back();
    idle.pop_back();
    storage->users = 1;
    return storage;
  }
  const size_t piece = kSmallestPiece << size_class;
  if (chunk_left_ < piece) {
    chunks_.push_back(arena_->allocate(kChunk, Lifetime::Workspace, kNoStream));
    chunk_left_ = kChunk;
  }
  Storage* storage = fresh(Kind::Small);
  storage->index = size_class;
  storage->bytes = chunks_.back()->host + (kChunk - chunk_left_);
  chunk_left_ -= piece;
  return storage;
}

Storage* Workspace::allocate_large(size_t nbytes) {
  for (size_t index = idle_large_.size(); index-- > 0;) {
    Storage* storage = idle_large_[index];
    const size_t capacity = storage->buffer->nbytes;
    if (capacity < nbytes || capacity > nbytes + nbytes / 2) continue;
    idle_large_.erase(idle_large_.begin() + index);
    idle_nbytes_ -= capacity;
    live_nbytes_ += capacity;
    peak_nbytes_ = std::max(peak_nbytes_, live_nbytes_);
    storage->users = 1;
    return storage;
  }
  // Idle blocks must not raise the peak, so the oldest are returned first, for the arena to merge.
  const size_t live = live_nbytes_ + nbytes;
  peak_nbytes_ = std::max(peak_nbytes_, live);
  auto oldest = idle_large_.begin();
  while (live + idle_nbytes_ > std::max(peak_nbytes_, kAlwaysKept)) {
    idle_nbytes_ -= (*oldest)->buffer->nbytes;
    retire(*oldest++);
  }
  idle_large_.erase(idle_large_.begin(), oldest);
  Storage* storage = adopt(Kind::Large, arena_->allocate(nbytes, Lifetime::Workspace, kNoStream));
  live_nbytes_ += storage->buffer->nbytes;
  return storage;
}

void Workspace::recycle(Storage* storage) {
  if (storage->kind == Kind::Inline) {
    spare_.push_back(storage);
  } else if (storage->kind == Kind::Small) {
    idle_small_[storage->index].push_back(storage);
  } else if (storage->kind == Kind::Large && !kExact) {
    live_nbytes_ -= storage->buffer->nbytes;
    idle_nbytes_ += storage->buffer->nbytes;
    idle_large_.push_back(storage);
  } else {
    retire(storage);
  }
}

void Workspace::retire(Storage* storage) {
  storage->buffer.reset();
  storage->object.reset();
  spare_.push_back(storage);
}

Opaque Workspace::keeper(const Storage& storage) const {
  if (storage.buffer) return storage.buffer;
  if (storage.kind == Kind::Object) return storage.object;
  if (storage.kind == Kind::Inline) return records_;
  const auto holds = [&](const std::shared_ptr<Buffer>& chunk) {
    return reinterpret_cast<uintptr_t>(storage.bytes) - reinterpret_cast<uintptr_t>(chunk->host) <
           kChunk;
  };
  return *std::find_if(chunks_.rbegin(), chunks_.rend(), holds);
}

}  // namespace ortcore::cpu

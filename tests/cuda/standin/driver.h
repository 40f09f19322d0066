// The state that the parts of the stand-in for the driver share.
#pragma once

#include <map>
#include <mutex>

#include "standin.h"

namespace standin {

constexpr int kDevices = 2;

enum class Kind { Device, Pinned, Reserved };

struct Block {
  size_t nbytes;
  Kind kind;
  int device;
  int protection;  // For the device. The host may touch only pinned blocks.
  bool mapped = true;
  int exposure = 0;  // The protection that its pages now have, unless it is pinned.
};

struct Driver {
  std::recursive_mutex mutex;
  std::map<uintptr_t, Block> blocks;
  std::map<std::string, long> counters;
  std::string violations;
  bool peers[kDevices][kDevices] = {};
  CUresult sticky = CUDA_SUCCESS;
};

Driver& driver();
Block* block_at(uintptr_t address, size_t nbytes);
long setting(const char* name, long otherwise);

// Runs all the work that is queued on every stream.
void drain_all();

// Runs `work` as the device would: its memory is there, and a fault is a sticky error.
void on_device(int device, const std::function<void()>& work);

}  // namespace standin

#define LOCKED                                   \
  std::lock_guard lock(standin::driver().mutex); \
  standin::count(__func__)

#define CHECK(condition)                                                     \
  if (!standin::require(condition, std::string(__func__) + ": " #condition)) \
  return CUDA_ERROR_INVALID_VALUE

#define IN_CONTEXT                                               \
  LOCKED;                                                        \
  if (standin::driver().sticky) return standin::driver().sticky; \
  CHECK(standin::current_device() >= 0)

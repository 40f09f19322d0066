// Streams, events, copies, launches and graphs.

#include <dlfcn.h>
#include <sys/mman.h>

#include <deque>
#include <memory>
#include <set>
#include <vector>

#include "driver.h"

using namespace standin;
using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  int device;
  std::deque<Work> queue = {};
  long queued = 0, done = 0;
  std::unique_ptr<CUgraph_st> capture = nullptr;
  bool destroyed = false;
};

struct CUevent_st {
  bool timed;
  CUstream stream = nullptr;
  long position = 0;
  std::shared_ptr<long> time = std::make_shared<long>();
};

struct CUfunc_st {
  void (*entry)(const void*);
  size_t nbytes;
  int device;
};

namespace {

std::set<CUstream> streams;

CUstream resolve(CUstream stream) {
  static CUstream legacy[kDevices];
  thread_local CUstream per_thread[kDevices];
  if (uintptr_t(stream) <= 2) {
    CUstream& own = (stream == CU_STREAM_PER_THREAD ? per_thread : legacy)[current_device()];
    if (!own) streams.insert(own = new CUstream_st{current_device()});
    return own;
  }
  const bool is_live = streams.contains(stream) && !stream->destroyed;
  return is_live && stream->device == current_device() ? stream : nullptr;
}

void drain(CUstream stream, long position) {
  if (stream->done >= position) return;
  on_device(stream->device, [&] {
    for (; stream->done < position; ++stream->done) {
      const Work work = std::move(stream->queue.front());
      stream->queue.pop_front();
      work();
    }
  });
}

bool is_mapped(void* address) {
  return msync(reinterpret_cast<void*>(uintptr_t(address) & ~uintptr_t{4095}), 1, MS_ASYNC) == 0;
}

bool reachable(uintptr_t address, size_t nbytes) {
  const Block* block = block_at(address, nbytes);
  return accessible(reinterpret_cast<void*>(address), nbytes) ||
         (block && driver().peers[current_device()][block->device]);
}

CUresult copy(uintptr_t target, uintptr_t source, size_t nbytes, CUstream stream) {
  CHECK(nbytes > 0 && reachable(target, nbytes) && reachable(source, nbytes));
  CHECK(target + nbytes <= source || source + nbytes <= target);
  return enqueue(stream, [=] {
    if (require(block_at(target, nbytes) && block_at(source, nbytes), "a copy outlived memory")) {
      memcpy(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), nbytes);
    }
  });
}

}  // namespace

void standin::drain_all() {
  for (CUstream stream : streams) drain(stream, stream->queued);
}

bool standin::is_capturing(CUstream given) {
  std::lock_guard lock(driver().mutex);
  const CUstream stream = resolve(given);
  return stream && stream->capture;
}

CUresult standin::enqueue(CUstream given, Work work) {
  IN_CONTEXT;
  const CUstream stream = resolve(given);
  CHECK(stream);
  if (stream->capture) {
    stream->capture->work.push_back(std::move(work));
  } else {
    count("work on stream " + std::to_string(uintptr_t(given)));
    stream->queue.push_back(std::move(work));
    ++stream->queued;
  }
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  for (CUstream stream : streams) CHECK(!stream->capture || stream->device != current_device());
  drain_all();
  return driver().sticky;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  CHECK(flags == CU_STREAM_NON_BLOCKING);
  streams.insert(*stream = new CUstream_st{current_device()});
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  IN_CONTEXT;
  CHECK(uintptr_t(stream) > 2 && resolve(stream) && !stream->capture);
  stream->destroyed = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream given) {
  IN_CONTEXT;
  const CUstream stream = resolve(given);
  CHECK(stream && !stream->capture);
  drain(stream, stream->queued);
  return driver().sticky;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  IN_CONTEXT;
  *event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING)};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  IN_CONTEXT;
  delete event;
  return CUDA_SUCCESS;
}

// The clock is a counter that the libraries' stand-ins advance.
CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  CHECK(resolve(stream) && !is_capturing(stream));
  enqueue(stream, [time = event->time] { *time = driver().counters["tick"]; });
  event->stream = resolve(stream);
  event->position = event->stream->queued;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  IN_CONTEXT;
  CHECK(flags == 0 && event->stream);
  return enqueue(stream, [other = event->stream, at = event->position] { drain(other, at); });
}

CUresult cuEventSynchronize(CUevent event) {
  IN_CONTEXT;
  CHECK(event->stream);
  drain(event->stream, event->position);
  return driver().sticky;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  IN_CONTEXT;
  for (CUevent event : {start, end}) {
    CHECK(event->timed && event->stream && event->stream->done >= event->position);
  }
  *milliseconds = *end->time - *start->time;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream) {
  IN_CONTEXT;
  return copy(target, source, nbytes, stream);
}

// Pageable memory is read at the call, and written before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t nbytes, CUstream stream) {
  IN_CONTEXT;
  if (const Block* block = block_at(uintptr_t(source), 1)) {
    CHECK(block->kind == Kind::Pinned);
    return copy(target, uintptr_t(source), nbytes, stream);
  }
  CHECK(reachable(target, nbytes) && !is_capturing(stream));
  const std::string staged(static_cast<const char*>(source), nbytes);
  return enqueue(stream, [=] { staged.copy(reinterpret_cast<char*>(target), nbytes); });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t nbytes, CUstream stream) {
  IN_CONTEXT;
  if (const Block* block = block_at(uintptr_t(target), 1)) {
    CHECK(block->kind == Kind::Pinned);
    return copy(uintptr_t(target), source, nbytes, stream);
  }
  CHECK(reachable(source, nbytes));
  enqueue(stream, [=] { memcpy(target, reinterpret_cast<void*>(source), nbytes); });
  return cuStreamSynchronize(stream);
}

// An image is the path of a shared library, which g++ made from the kernel's text.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(image), RTLD_NOW));
  return require(*module, *module ? "" : dlerror()) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  CHECK(dlsym(module, name));
  *function =
      new CUfunc_st{reinterpret_cast<void (*)(const void*)>(dlsym(module, "standin_entry")),
                    *static_cast<size_t*>(dlsym(module, "standin_nbytes")), current_device()};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** parameters, void** extra) {
  IN_CONTEXT;
  CHECK(function->device == current_device() && parameters && !extra && shared == 0);
  CHECK(grid_x > 0 && grid_x < 1u << 31 && grid_y == 1 && grid_z == 1);
  CHECK(block_x > 0 && block_x <= 1024 && block_x % 32 == 0 && block_y == 1 && block_z == 1);
  CHECK(function->nbytes <= 4096);
  const auto* first = static_cast<const uint64_t*>(parameters[0]);
  const std::vector<uint64_t> words(first, first + function->nbytes / 8);
  return enqueue(stream, [=] {
    for (const uint64_t word : words) {
      // What looks like an address, and is one in this process, must be the device's to use.
      auto* pointer = reinterpret_cast<void*>(word);
      if (word >> 40 == 0 || word >> 47 != 0 || !is_mapped(pointer)) continue;
      if (!require(accessible(pointer, 0), "a kernel was given memory not its device's")) return;
    }
    require(run_grid(function->entry, words.data(), grid_x, block_x), "threads diverged");
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  IN_CONTEXT;
  CHECK(uintptr_t(stream) > 1 && resolve(stream) && !is_capturing(stream));
  CHECK(mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  resolve(stream)->capture = std::make_unique<CUgraph_st>();
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  IN_CONTEXT;
  CHECK(is_capturing(stream));
  *graph = resolve(stream)->capture.release();
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  IN_CONTEXT;
  CHECK(flags == 0);
  *executable = new CUgraphExec_st{*graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  IN_CONTEXT;
  return enqueue(stream, [all = executable->work] {
    for (const Work& work : all) work();
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  IN_CONTEXT;
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  IN_CONTEXT;
  delete executable;
  return CUDA_SUCCESS;
}

}  // extern "C"

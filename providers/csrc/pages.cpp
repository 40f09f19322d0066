#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <system_error>

#include "ortcore/error.h"

namespace ortcore {
namespace {

// Huge pages save a fault for every 4 KiB of weights loaded, and TLB misses on every run. Smaller
// blocks that may stay part empty go without, since touching one byte of a huge page makes all of
// it resident.
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSmallestHugeBlock = 2 * kHugePage;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

Pages::Pages(size_t nbytes, Use use) {
  if (nbytes == 0 || nbytes > SIZE_MAX / 2) {
    throw Error(nbytes ? ErrorKind::OutOfMemory : ErrorKind::InvalidArgument,
                "a mapping cannot have " + std::to_string(nbytes) + " bytes");
  }
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t length = (nbytes + page - 1) / page * page;
  const bool huge = length >= (use == Use::Whole ? kHugePage : kSmallestHugeBlock);
  const size_t slack = huge ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw Error(ErrorKind::OutOfMemory,
                "the system refused " + std::to_string(nbytes) + " bytes: " + last_error());
  }
  data_ = static_cast<std::byte*>(mapped);
  nbytes_ = length;
  if (slack) {
    const size_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
    if (head) munmap(data_, head);
    data_ += head;
    munmap(data_ + length, slack - head);
#ifdef MADV_HUGEPAGE
    madvise(data_, length, MADV_HUGEPAGE);  // Only a hint, so failure is fine.
#endif
  }
}

Pages::Pages(size_t nbytes, int descriptor) {
  void* mapped = mmap(nullptr, nbytes, PROT_READ, MAP_SHARED, descriptor, 0);
  if (mapped == MAP_FAILED) throw Error(ErrorKind::Fail, "mmap failed: " + last_error());
  data_ = static_cast<std::byte*>(mapped);
  nbytes_ = nbytes;
}

void Pages::protect(bool read, bool write) {
  if (!data_) throw Error(ErrorKind::InvalidArgument, "These pages have been released.");
  if (mprotect(data_, nbytes_, (read ? PROT_READ : 0) | (write ? PROT_WRITE : 0)) != 0) {
    throw Error(ErrorKind::Fail, "mprotect failed: " + last_error());
  }
}

void Pages::release() {
  if (data_) munmap(data_, nbytes_);
  data_ = nullptr;
  nbytes_ = 0;
}

}  // namespace ortcore

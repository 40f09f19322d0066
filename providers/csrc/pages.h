// Whole pages of host memory.
#pragma once

#include <cstddef>

namespace ortcore {

class Pages {
 public:
  // Whether all of the pages are sure to be written.
  enum class Use { Partial, Whole };

  // Maps zeroed pages, or throws ErrorKind::OutOfMemory.
  explicit Pages(size_t nbytes, Use use = Use::Partial);
  // Maps the start of a file for reading, shared with every process that maps it.
  Pages(size_t nbytes, int descriptor);
  ~Pages() { release(); }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  std::byte* data() const { return data_; }
  size_t nbytes() const { return nbytes_; }

  void protect(bool read, bool write);
  void release();

 private:
  std::byte* data_ = nullptr;
  size_t nbytes_ = 0;
};

}  // namespace ortcore

// A dense, row-major tensor in some device's memory.
#pragma once

#include <memory>
#include <vector>

#include "ortcore/buffer.h"
#include "ortcore/element_type.h"
#include "ortcore/shape.h"

namespace ortcore {

// The elements start at the buffer's first byte, and the buffer holds exactly `nbytes()`.
struct Tensor {
  std::shared_ptr<Buffer> buffer;
  ElementType element_type = ElementType::Undefined;
  std::vector<int64_t> shape;

  int64_t size() const { return element_count(shape); }
  size_t nbytes() const { return byte_count(element_type, shape); }

  // Null if the host cannot address the buffer. An empty tensor's pointer may be null too.
  template <typename T>
  T* data() const {
    return reinterpret_cast<T*>(buffer->host);
  }
};

}  // namespace ortcore

// Parts of buffers, and tensors over them.
#pragma once

#include "ortcore/tensor.h"

namespace ortcore {

// A slice keeps the whole buffer alive.
std::shared_ptr<Buffer> slice(const std::shared_ptr<Buffer>& whole, size_t offset, size_t nbytes,
                              bool read_only);

bool overlaps(const Buffer& a, const Buffer& b);

// A tensor over the start of `buffer`, which must be large enough.
Tensor view_as(std::shared_ptr<Buffer> buffer, ElementType type, std::vector<int64_t> shape);

Tensor reshape(const Tensor& tensor, std::vector<int64_t> shape);

// Throws unless the host can address the buffer.
void require_host(const Buffer& buffer);

// Convert sub-byte types between NumPy's form, with one element per byte, and ONNX's packed form.
void pack_bits(const uint8_t* elements, int64_t count, int bits, uint8_t* packed);
void unpack_bits(const uint8_t* packed, int64_t count, int bits, uint8_t* elements);

}  // namespace ortcore

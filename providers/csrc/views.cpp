#include "views.h"

#include <algorithm>

namespace ortcore {
namespace {

struct Slice final : Buffer {
  explicit Slice(const std::shared_ptr<Buffer>& buffer) : Buffer(*buffer), whole(buffer) {
    // Point past intermediate slices, so that a chain of them is never destroyed recursively.
    if (auto* part = dynamic_cast<Slice*>(buffer.get())) whole = part->whole;
  }
  std::shared_ptr<Buffer> whole;
};

bool ranges_meet(uintptr_t a, size_t a_nbytes, uintptr_t b, size_t b_nbytes) {
  return a < b + b_nbytes && b < a + a_nbytes;
}

}  // namespace

std::shared_ptr<Buffer> slice(const std::shared_ptr<Buffer>& whole, size_t offset, size_t nbytes,
                              bool read_only) {
  if (offset > whole->nbytes || nbytes > whole->nbytes - offset) {
    throw Error(ErrorKind::InvalidArgument, "Cannot take " + std::to_string(nbytes) +
                                                " bytes at offset " + std::to_string(offset) +
                                                " of a buffer of " + std::to_string(whole->nbytes) +
                                                " bytes.");
  }
  auto part = std::make_shared<Slice>(whole);
  part->offset += offset;
  part->nbytes = nbytes;
  if (part->address) part->address += offset;
  if (part->host) part->host += offset;
  part->read_only |= read_only;
  part->borrowed = true;
  return part;
}

bool overlaps(const Buffer& a, const Buffer& b) {
  if (a.nbytes == 0 || b.nbytes == 0) return false;
  if (a.host && b.host) {
    return ranges_meet(reinterpret_cast<uintptr_t>(a.host), a.nbytes,
                       reinterpret_cast<uintptr_t>(b.host), b.nbytes);
  }
  if (a.address && b.address) return ranges_meet(a.address, a.nbytes, b.address, b.nbytes);
  return a.handle && a.handle == b.handle && ranges_meet(a.offset, a.nbytes, b.offset, b.nbytes);
}

Tensor view_as(std::shared_ptr<Buffer> buffer, ElementType type, std::vector<int64_t> shape) {
  const size_t nbytes = byte_count(type, shape);
  if (nbytes > buffer->nbytes) {
    throw Error(ErrorKind::InvalidArgument,
                std::string(name_of(type)) + to_string(shape) + " needs " + std::to_string(nbytes) +
                    " bytes, but the buffer has " + std::to_string(buffer->nbytes) + ".");
  }
  if (nbytes < buffer->nbytes) buffer = slice(buffer, 0, nbytes, false);
  return {std::move(buffer), type, std::move(shape)};
}

Tensor reshape(const Tensor& tensor, std::vector<int64_t> shape) {
  if (element_count(shape) != tensor.size()) {
    throw Error(ErrorKind::InvalidArgument, "Cannot reshape " + to_string(tensor.shape) + " to " +
                                                to_string(shape) + ": their sizes differ.");
  }
  return {tensor.buffer, tensor.element_type, std::move(shape)};
}

void require_host(const Buffer& buffer) {
  if (buffer.nbytes && !buffer.host) {
    throw Error(ErrorKind::InvalidArgument,
                "The host cannot address this buffer: it is in a device's own memory. Download it "
                "first, or give its allocator a host_address().");
  }
}

void pack_bits(const uint8_t* elements, int64_t count, int bits, uint8_t* packed) {
  std::fill_n(packed, (count * bits + 7) / 8, 0);
  for (int64_t index = 0, bit = 0; index < count; ++index, bit += bits) {
    const unsigned shifted = (elements[index] & ((1u << bits) - 1)) << (bit % 8);
    packed[bit / 8] |= shifted & 0xFF;
    if (bit % 8 + bits > 8) packed[bit / 8 + 1] |= shifted >> 8;
  }
}

void unpack_bits(const uint8_t* packed, int64_t count, int bits, uint8_t* elements) {
  for (int64_t index = 0, bit = 0; index < count; ++index, bit += bits) {
    unsigned window = packed[bit / 8];
    if (bit % 8 + bits > 8) window |= packed[bit / 8 + 1] << 8;
    elements[index] = (window >> (bit % 8)) & ((1u << bits) - 1);
  }
}

}  // namespace ortcore

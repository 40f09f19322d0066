// MurmurHash3, the 32-bit form, of each number's bytes or each string's UTF-8.
#include <bit>

#include "engine/frame.h"

namespace ortcore::cpu {
namespace {

uint32_t hash_of(std::string_view bytes, uint32_t hash) {
  for (size_t at = 0; at < bytes.size(); at += 4) {
    const std::string_view piece = bytes.substr(at, 4);
    uint32_t word = 0;
    std::memcpy(&word, piece.data(), piece.size());
    hash ^= std::rotl(word * 0xcc9e2d51, 15) * 0x1b873593;
    if (piece.size() == 4) hash = std::rotl(hash, 13) * 5 + 0xe6546b64;
  }
  hash ^= uint32_t(bytes.size());
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35;
  return hash ^ hash >> 16;
}

class MurmurHash final : public Step {
 public:
  explicit MurmurHash(const Attributes& attributes)
      : seed_(attributes.integer("seed", 0)),
        to_(attributes.integer("positive", 1) ? ElementType::UInt32 : ElementType::Int32) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    auto* y = reinterpret_cast<uint32_t*>(call.output(0, to_, x.shape).bytes);
    const size_t width = x.width();
    std::string spare;
    for (int64_t i = 0; i < x.size; ++i) {
      std::string_view bytes(reinterpret_cast<const char*>(x.bytes) + i * width, width);
      if (x.type == ElementType::String)
        bytes = call.frame().caller().utf8(x.data<Text>()[i], spare);
      y[i] = hash_of(bytes, seed_);
    }
  }

 private:
  uint32_t seed_;
  ElementType to_;
};

const Registration kMurmurHash("MurmurHash3", make<MurmurHash>);

}  // namespace
}  // namespace ortcore::cpu

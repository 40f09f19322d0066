// Hashing for tables whose keys come from a model, which could put them all in one bucket.
#pragma once

#include <cstdint>
#include <random>

namespace ortcore::cpu {

inline const uint64_t kHashSecret = std::random_device()() * uint64_t{0x100000001};

// Mixes `value`'s bits with a seed that differs in each process.
inline uint64_t scrambled(uint64_t value) {
  const __uint128_t product = __uint128_t(value ^ kHashSecret) * 0x9e3779b97f4a7c15;
  return uint64_t(product >> 64) ^ uint64_t(product);
}

}  // namespace ortcore::cpu

// What the stand-ins for cuBLASLt and cuDNN need from the stand-in for the driver.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <string>

namespace standin {

// Notes a broken rule, for the running test to fail on, unless `condition` holds. Returns it.
bool require(bool condition, const std::string& rule);

// Adds to a counter that tests can read.
void count(const std::string& name);

// The device whose context is current, or -1.
int current_device();

// Whether the current device may use these bytes.
bool accessible(const void* address, size_t nbytes);

bool is_capturing(CUstream stream);

// Work runs as late as the rules allow, so a missing wait gives a wrong result.
CUresult enqueue(CUstream stream, std::function<void()> work);

enum class Type { Float, Half, Bfloat };

inline size_t width(Type type) { return type == Type::Float ? 4 : 2; }

inline float load(Type type, const void* base, int64_t index) {
  if (type == Type::Float) return static_cast<const float*>(base)[index];
  if (type == Type::Half) return static_cast<const _Float16*>(base)[index];
  const uint32_t bits = uint32_t(static_cast<const uint16_t*>(base)[index]) << 16;
  return __builtin_bit_cast(float, bits);
}

inline void store(Type type, void* base, int64_t index, float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  if (type == Type::Float) {
    static_cast<float*>(base)[index] = value;
  } else if (type == Type::Half) {
    static_cast<_Float16*>(base)[index] = _Float16(value);
  } else {
    static_cast<uint16_t*>(base)[index] =
        value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

inline float to_tf32(float value) {
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & ~0x1fffu);
}

// Runs a grid of one-dimensional blocks on fibers. Returns false if threads diverged at a barrier.
bool run_grid(void (*kernel)(const void*), const void* arguments, unsigned blocks,
              unsigned threads);

}  // namespace standin

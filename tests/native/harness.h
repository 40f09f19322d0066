// The little that the native tests need: registration, checks and random data.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace ortcore::cpu::testing {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

bool add_test(const char* group, const char* name, void (*body)());

// Names the case in hand, for the message of a failure.
void describe(std::initializer_list<int64_t> parameters);

[[noreturn]] void fail(const char* file, int line, const std::string& message);

// Passes if both are NaN, if they are equal as floats, or if they differ by `tolerance` at most.
void check_near(float got, double want, double tolerance, const char* file = __builtin_FILE(),
                int line = __builtin_LINE());

// Uniform in [-1, 1), and the same in every run. The size is exact, for AddressSanitizer's sake.
std::vector<float> random_floats(int64_t count);

}  // namespace ortcore::cpu::testing

// The group is `pool`, `arena`, or `kernels`, which is run once for each instruction set.
#define TEST(group, name)                                                   \
  void name();                                                              \
  [[maybe_unused]] const bool name##_added = add_test(#group, #name, name); \
  void name()

#define CHECK(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))

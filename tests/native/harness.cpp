#include "harness.h"

#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>

#include "simd/isa.h"

namespace ortcore::cpu::testing {
namespace {

constexpr int kSkipped = 77;

struct Test {
  std::string group, name;
  void (*body)();
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

std::vector<int64_t> current_case;
std::minstd_rand generator;

bool asks_for_unavailable_set() {
  const char* wanted = std::getenv("ORTCORE_CPU_ISA");
  for (Isa isa : {Isa::Avx2, Isa::Avx512}) {
    if (wanted && std::string(wanted) == name_of(isa)) return !is_available(isa);
  }
  return false;
}

int run_group(const std::string& group) {
  if (asks_for_unavailable_set()) return kSkipped;
  int passed = 0, failed = 0;
  for (const Test& test : tests()) {
    if (test.group != group) continue;
    current_case.clear();
    generator.seed();
    try {
      test.body();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s\n  %s\n  case:", test.name.c_str(), error.what());
      for (int64_t parameter : current_case) std::printf(" %s", std::to_string(parameter).c_str());
      std::puts("");
      ++failed;
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return passed == 0 || failed > 0;
}

}  // namespace

bool add_test(const char* group, const char* name, void (*body)()) {
  tests().push_back({group, name, body});
  return true;
}

void describe(std::initializer_list<int64_t> parameters) { current_case = parameters; }

void fail(const char* file, int line, const std::string& message) {
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + message);
}

void check_near(float got, double want, double tolerance, const char* file, int line) {
  if (std::isnan(want) ? std::isnan(got) : got == static_cast<float>(want)) return;
  if (std::isfinite(want) && std::abs(got - want) <= tolerance) return;
  char message[80];
  std::snprintf(message, sizeof message, "got %.9g, expected %.9g", got, want);
  fail(file, line, message);
}

std::vector<float> random_floats(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(generator() % (1 << 24)) * 0x1p-23f - 1;
  return values;
}

}  // namespace ortcore::cpu::testing

int main(int count, char** arguments) {
  if (count == 2) return ortcore::cpu::testing::run_group(arguments[1]);
  std::puts("Usage: native_tests pool|kernels");
  return 2;
}

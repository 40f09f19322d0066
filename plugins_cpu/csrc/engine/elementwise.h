// The loops around elementwise steps: broadcasting, layouts, threads, and in-place reuse of inputs.
#pragma once

#include "engine/step.h"

namespace ortcore::cpu {

// How many elements a thread should take at a time, according to the cost of each.
inline constexpr int64_t kCheapGrain = 8192;
inline constexpr int64_t kCostlyGrain = 2048;

// A contiguous run of results. An operand that does not advance is broadcast over the whole run.
struct Row {
  const void* settings;
  const std::byte* operands[3];
  bool advances[3];
  std::byte* results;  // May be the same as an operand.
  int64_t length;

  template <typename T>
  const T* operand(int index) const {
    return reinterpret_cast<const T*>(operands[index]);
  }
  template <typename T>
  T* result() const {
    return reinterpret_cast<T*>(results);
  }
};

struct Elementwise {
  void (*kernel)(const Row& row) = nullptr;
  ElementType result = ElementType::Undefined;
  const void* settings = nullptr;
  int64_t grain = kCheapGrain;
};

// Computes output 0 from the first `count` inputs, at most three, broadcast against each other.
// The kernel is given raw bytes, so check the inputs' types first.
void run_elementwise(Call& call, size_t count, const Elementwise& operation);

// Kernels for unary and binary functions. A function that has state is passed in `*row.settings`.
template <typename Function>
Function function_of(const Row& row) {
  if constexpr (std::is_empty_v<Function>) {
    return {};
  } else {
    return *static_cast<const Function*>(row.settings);
  }
}

template <typename Function, typename X, typename Y>
void unary_row(const Row& row) {
  const Function function = function_of<Function>(row);
  const X* x = row.operand<X>(0);
  Y* y = row.result<Y>();
#pragma GCC ivdep
  for (int64_t i = 0, length = row.length; i < length; ++i) y[i] = function(x[i]);
}

template <typename Function, typename A, typename B, typename Y>
void binary_row(const Row& row) {
  const Function function = function_of<Function>(row);
  const A* a = row.operand<A>(0);
  const B* b = row.operand<B>(1);
  Y* y = row.result<Y>();
  const int64_t length = row.length;
  if (!row.advances[1]) {
    const B right = *b;
#pragma GCC ivdep
    for (int64_t i = 0; i < length; ++i) y[i] = function(a[i], right);
  } else if (!row.advances[0]) {
    const A left = *a;
#pragma GCC ivdep
    for (int64_t i = 0; i < length; ++i) y[i] = function(left, b[i]);
  } else {
#pragma GCC ivdep
    for (int64_t i = 0; i < length; ++i) y[i] = function(a[i], b[i]);
  }
}

// Compiles one loop and not three, for a function that no compiler could vectorise.
template <typename Function, typename A, typename B, typename Y>
void costly_binary_row(const Row& row) {
  const Function function = function_of<Function>(row);
  for (int64_t i = 0; i < row.length; ++i) {
    row.result<Y>()[i] =
        function(row.operand<A>(0)[i * row.advances[0]], row.operand<B>(1)[i * row.advances[1]]);
  }
}

}  // namespace ortcore::cpu

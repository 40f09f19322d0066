// Visits the positions of a shape in row-major order, tracking an offset into each of N tensors.
#pragma once

#include <array>

#include "engine/checks.h"

namespace ortcore::cpu {

template <size_t N>
class Walk {
 public:
  using Offsets = std::array<int64_t, N>;

  // Drops axes of size one, and merges adjacent axes that are contiguous in every tensor.
  Walk(Dimensions shape, const std::array<Dimensions, N>& strides) : count_(product(shape)) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) continue;
      Axis next{shape[axis], {}};
      bool merges = !axes_.empty();
      for (size_t n = 0; n < N; ++n) {
        next.strides[n] = strides[n][axis];
        merges = merges && axes_.back().strides[n] == next.strides[n] * next.size;
      }
      if (merges) {
        axes_.back() = {axes_.back().size * next.size, next.strides};
      } else {
        axes_.push_back(next);
      }
    }
    if (axes_.empty()) axes_.push_back({1, {}});
  }

  struct Axis {
    int64_t size;
    Offsets strides;
  };
  const SmallVector<Axis>& axes() const { return axes_; }
  int64_t count() const { return count_; }
  // The strides between consecutive elements of a row.
  const Offsets& steps() const { return axes_.back().strides; }

  // Calls `row(position, length, offsets)` for the runs along the last axis in [begin, end).
  template <typename Row>
  void rows(int64_t begin, int64_t end, Row&& row) const {
    if (begin >= end) return;
    const size_t last = axes_.size() - 1;
    Shape index(axes_.size(), 0);
    Offsets offsets{};
    int64_t rest = begin;
    for (size_t axis = last; rest; rest /= axes_[axis--].size) {
      index[axis] = rest % axes_[axis].size;
      advance(offsets, axis, index[axis]);
    }
    for (int64_t column = index[last];; column = 0) {
      const int64_t length = axes_[last].size - column;
      row(begin, length < end - begin ? length : end - begin, offsets);
      if ((begin += length) >= end) return;
      advance(offsets, last, -column);
      size_t axis = last - 1;
      for (; ++index[axis] == axes_[axis].size; --axis) {
        advance(offsets, axis, 1 - index[axis]);
        index[axis] = 0;
      }
      advance(offsets, axis, 1);
    }
  }

 private:
  void advance(Offsets& offsets, size_t axis, int64_t by) const {
    for (size_t n = 0; n < N; ++n) offsets[n] += by * axes_[axis].strides[n];
  }

  SmallVector<Axis> axes_;
  int64_t count_;
};

}  // namespace ortcore::cpu

// A vector of trivially copyable values that uses the heap only for more than eight of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <span>

namespace ortcore::cpu {

template <typename T>
class SmallVector {
 public:
  SmallVector() {}
  SmallVector(size_t count, T value) { resize(count, value); }
  SmallVector(std::initializer_list<T> values) { append({values.begin(), values.size()}); }
  explicit SmallVector(std::span<const T> values) { append(values); }
  SmallVector(const SmallVector& other) { append(other); }
  ~SmallVector() {
    if (data_ != inline_) delete[] data_;
  }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) assign(other);
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  const T* begin() const { return data_; }
  T* end() { return data_ + size_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  std::span<const T> first(size_t count) const { return {data_, count}; }
  std::span<const T> from(size_t start) const { return {data_ + start, size_ - start}; }
  std::span<const T> between(size_t start, size_t end) const {
    return {data_ + start, end - start};
  }

  void push_back(T value) {
    if (size_ == capacity_) [[unlikely]] {
      grow();
    }
    data_[size_++] = value;
  }
  void pop_back() { --size_; }
  // `values` must not lie in this vector.
  [[gnu::noinline]] void append(std::span<const T> values) {
    for (const T& value : values) push_back(value);
  }
  void assign(std::span<const T> values) {
    size_ = 0;
    append(values);
  }
  [[gnu::noinline]] void resize(size_t count, T value = {}) {
    while (size_ < count) push_back(value);
    size_ = count;
  }

  bool operator==(const SmallVector& other) const {
    if (size_ != other.size_) return false;
    for (size_t index = 0; index < size_; ++index) {
      if (data_[index] != other.data_[index]) return false;
    }
    return true;
  }

 private:
  static constexpr size_t kInline = 8;

  [[gnu::noinline, gnu::cold]] void grow() {
    T* larger = new T[2 * capacity_];
    std::memcpy(larger, data_, size_ * sizeof(T));
    if (data_ != inline_) delete[] data_;
    data_ = larger;
    capacity_ *= 2;
  }

  T* data_ = inline_;
  size_t size_ = 0;
  size_t capacity_ = kInline;
  T inline_[kInline];
};

// Also used for strides, axes and other short lists of integers.
using Shape = SmallVector<int64_t>;

}  // namespace ortcore::cpu

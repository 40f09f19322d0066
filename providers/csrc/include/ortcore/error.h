// The exception that native code throws. Each kind becomes the Python class of the same name.
#pragma once

#include <stdexcept>
#include <string>

namespace ortcore {

enum class ErrorKind { Fail, InvalidArgument, OutOfMemory, Cancelled };

// Visible outside its module, so that one module can catch what another throws.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace ortcore

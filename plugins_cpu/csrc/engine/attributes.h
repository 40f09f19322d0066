// The settings that Python gives a step when it lowers a node.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ortcore::cpu {

class StepList;

// A getter refuses an attribute that is missing or of another kind. Integers also read as reals.
class Attributes {
 public:
  // A single value is a list of one.
  struct Entry {
    std::string name;
    std::vector<int64_t> integers;
    std::vector<double> reals;
    std::vector<std::string> texts;
    const StepList* body = nullptr;
  };

  Attributes();
  ~Attributes();
  Entry& add(std::string name);

  bool has(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  int64_t integer(std::string_view name, int64_t otherwise) const;
  bool flag(std::string_view name) const { return integer(name, 0) != 0; }
  double real(std::string_view name) const;
  double real(std::string_view name, double otherwise) const;
  const std::string& text(std::string_view name) const;
  // Returns the index of the attribute's value in `choices`.
  int choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  // The lists are empty if the attribute is missing.
  const std::vector<int64_t>& integers(std::string_view name) const;
  const std::vector<double>& reals(std::string_view name) const;
  const std::vector<std::string>& texts(std::string_view name) const;
  // The result lives as long as the step does.
  const StepList& body(std::string_view name) const;

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  const Entry& find(std::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace ortcore::cpu

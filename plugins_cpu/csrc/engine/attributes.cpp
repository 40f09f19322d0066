#include "engine/attributes.h"

#include "engine/checks.h"

namespace ortcore::cpu {
namespace {

const Attributes::Entry kMissing;

void require(bool holds, std::string_view name, const char* kind) {
  if (!holds) refuse("the attribute '", name, "' must be ", kind);
}

}  // namespace

Attributes::Attributes() = default;
Attributes::~Attributes() = default;

Attributes::Entry& Attributes::add(std::string name) {
  entries_.emplace_back().name = std::move(name);
  return entries_.back();
}

const Attributes::Entry& Attributes::find(std::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.name == name) return entry;
  }
  return kMissing;
}

bool Attributes::has(std::string_view name) const { return &find(name) != &kMissing; }

int64_t Attributes::integer(std::string_view name) const {
  require(find(name).integers.size() == 1, name, "an integer");
  return find(name).integers[0];
}

int64_t Attributes::integer(std::string_view name, int64_t otherwise) const {
  return has(name) ? integer(name) : otherwise;
}

double Attributes::real(std::string_view name) const {
  require(find(name).reals.size() == 1, name, "a number");
  return find(name).reals[0];
}

double Attributes::real(std::string_view name, double otherwise) const {
  return has(name) ? real(name) : otherwise;
}

const std::string& Attributes::text(std::string_view name) const {
  require(find(name).texts.size() == 1, name, "a string");
  return find(name).texts[0];
}

int Attributes::choice(std::string_view name,
                       std::initializer_list<std::string_view> choices) const {
  std::string listed;
  for (const std::string_view& option : choices) {
    if (option == text(name)) return static_cast<int>(&option - choices.begin());
    listed.append(listed.empty() ? "" : ", ").append(option);
  }
  refuse("the attribute '", name, "' is '", text(name), "', but must be one of ", listed);
}

const std::vector<int64_t>& Attributes::integers(std::string_view name) const {
  const Entry& entry = find(name);
  require(entry.integers.size() == entry.reals.size() + entry.texts.size(), name, "integers");
  return entry.integers;
}

const std::vector<double>& Attributes::reals(std::string_view name) const {
  require(find(name).texts.empty(), name, "numbers");
  return find(name).reals;
}

const std::vector<std::string>& Attributes::texts(std::string_view name) const {
  require(find(name).reals.empty(), name, "strings");
  return find(name).texts;
}

const StepList& Attributes::body(std::string_view name) const {
  require(find(name).body != nullptr, name, "a graph");
  return *find(name).body;
}

}  // namespace ortcore::cpu

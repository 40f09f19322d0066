// Decodes protobuf's wire format into Python objects, by a table of message layouts.
//
// The input is not trusted: every length is checked against its enclosing message, and the nesting
// and the number of objects are limited. The rules are protobuf's own. Of a single field the last
// value counts, but the parts of a single message are merged. Repeated numbers may be packed or
// not. A field with an unknown number or the wrong wire type is skipped.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ortcore/python.h"

namespace ortcore::python::protobuf {

namespace py = pybind11;
using Bytes = std::string_view;

static_assert(std::endian::native == std::endian::little, "Fixed-width fields are copied as is.");

enum class WireType { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };
enum class Kind { Int32, Int64, Float, Double, Text, Binary, Message };
// A `Choice` is a member of its message's one `oneof`. `Deferred` messages are left as a list of
// bytes, and `Unused` ones are only checked.
enum class Role { Single, Repeated, Choice, Deferred, Unused };

struct Field {
  py::str name;
  Kind kind;
  Role role;
  size_t layout;  // Of a message.

  WireType wire_type() const {
    if (kind == Kind::Int32 || kind == Kind::Int64) return WireType::Varint;
    if (kind == Kind::Float) return WireType::Fixed32;
    return kind == Kind::Double ? WireType::Fixed64 : WireType::Delimited;
  }
  bool is_numbers() const { return role == Role::Repeated && wire_type() != WireType::Delimited; }
};

struct Layout {
  py::object type;
  std::vector<Field> fields;
  std::vector<int> by_number;  // Positions in `fields`, or -1.
};

[[noreturn, gnu::cold, gnu::noinline]] inline void malformed(const char* fault) {
  throw std::invalid_argument(fault);
}

// Takes values from the front of a range of bytes.
class Cursor {
 public:
  explicit Cursor(Bytes bytes) : rest_(bytes) {}

  bool is_empty() const { return rest_.empty(); }

  uint64_t varint() {
    uint64_t value = 0;
    const size_t longest = std::min(rest_.size(), kLongestVarint);
    for (size_t index = 0; index < longest; ++index) {
      const uint8_t byte = rest_[index];
      value |= uint64_t(byte & 0x7F) << 7 * index;
      if (byte < 0x80) {
        rest_.remove_prefix(index + 1);
        return value;
      }
    }
    malformed("a number does not end");
  }

  // Returns a value's bytes, without the length that a delimited one starts with.
  [[gnu::always_inline]] Bytes value(WireType type) {
    const Bytes before = rest_;
    switch (type) {
      case WireType::Varint:
        varint();
        return {before.data(), rest_.data()};
      case WireType::Fixed64:
        return take(8);
      case WireType::Delimited:
        return take(varint());
      case WireType::Fixed32:
        return take(4);
    }
    malformed("a field has no known wire type");
  }

 private:
  static constexpr size_t kLongestVarint = 10;

  Bytes take(uint64_t nbytes) {
    if (nbytes > rest_.size()) malformed("a field ends after its message does");
    const Bytes taken = {rest_.data(), nbytes};
    rest_.remove_prefix(nbytes);
    return taken;
  }

  Bytes rest_;
};

// One call of `Decoder::decode`.
class Decoding {
 public:
  Decoding(const std::vector<Layout>& layouts, size_t max_messages)
      : layouts_(layouts), allowance_(max_messages) {}

  // Checks the whole structure first, so that a refusal is quick and takes no memory.
  void check(size_t index, Bytes bytes, int depth, bool is_built) {
    if (is_built && allowance_-- == 0) throw std::overflow_error("too many messages");
    if (depth > kMaxDepth) {
      py::set_error(PyExc_RecursionError, "messages are nested too deeply");
      throw py::error_already_set();
    }
    const Layout& layout = layouts_[index];
    each_field(layout, bytes, [&](size_t position, WireType, Bytes content) {
      const Field& field = layout.fields[position];
      if (field.kind != Kind::Message) return;
      check(field.layout, content, depth + 1, is_built && field.role < Role::Deferred);
    });
  }

  py::object message(size_t index, std::span<const Bytes> parts) {
    const Layout& layout = layouts_[index];
    std::vector<Slot> slots(layout.fields.size());
    for (const Bytes part : parts) {
      each_field(layout, part, [&](size_t position, WireType type, Bytes content) {
        const Field& field = layout.fields[position];
        if (field.role == Role::Choice) forget_other_choices(layout, slots, position);
        add(field, type, content, slots[position]);
      });
    }
    py::object result = layout.type();
    for (size_t position = 0; position < slots.size(); ++position) {
      const Field& field = layout.fields[position];
      Slot& slot = slots[position];
      if (!slot.parts.empty()) slot.value = message(field.layout, slot.parts);
      if (!slot.numbers.empty()) slot.value = array(field.kind, slot.numbers);
      if (slot.value) py::setattr(result, field.name, slot.value);
    }
    return result;
  }

 private:
  static constexpr int kMaxDepth = 100;  // protobuf's own limit.

  // What has been read of one field.
  struct Slot {
    py::object value;
    std::string numbers;       // Repeated numbers, as an array holds them.
    std::vector<Bytes> parts;  // Of a single message.
  };

  template <typename Visit>
  static void each_field(const Layout& layout, Bytes bytes, const Visit& visit) {
    for (Cursor cursor(bytes); !cursor.is_empty();) {
      const uint64_t tag = cursor.varint(), number = tag >> 3;
      if (number == 0 || tag > UINT32_MAX) malformed("a field has no number");
      const auto type = WireType(tag & 7);
      const Bytes content = cursor.value(type);
      const int position = number < layout.by_number.size() ? layout.by_number[number] : -1;
      if (position < 0) continue;
      const Field& field = layout.fields[position];
      if (type == field.wire_type() || (type == WireType::Delimited && field.is_numbers())) {
        visit(position, type, content);
      }
    }
  }

  static void forget_other_choices(const Layout& layout, std::vector<Slot>& slots, size_t kept) {
    for (size_t position = 0; position < slots.size(); ++position) {
      if (position != kept && layout.fields[position].role == Role::Choice) slots[position] = {};
    }
  }

  void add(const Field& field, WireType type, Bytes content, Slot& slot) {
    if (field.role == Role::Unused) return;
    if (field.is_numbers()) {
      append_numbers(field, type, content, slot.numbers);
    } else if (field.role == Role::Repeated || field.role == Role::Deferred) {
      if (!slot.value) slot.value = py::list();
      py::reinterpret_borrow<py::list>(slot.value).append(entry(field, content));
    } else if (field.kind == Kind::Message) {
      slot.parts.push_back(content);
    } else {
      slot.value = scalar(field.kind, content);
    }
  }

  // Returns an entry of a list. Equal strings are one object: a forest has millions of a few words.
  py::object entry(const Field& field, Bytes content) {
    if (field.role == Role::Deferred) return scalar(Kind::Binary, content);
    if (field.kind == Kind::Message) return message(field.layout, {&content, 1});
    py::object& known = (field.kind == Kind::Text ? texts_ : binaries_)[content];
    if (!known) known = scalar(field.kind, content);
    return known;
  }

  static void append_numbers(const Field& field, WireType type, Bytes content, std::string& to) {
    if (field.wire_type() == WireType::Varint) {
      for (Cursor cursor(content); !cursor.is_empty();) {
        const uint64_t number = cursor.varint();
        to.append(reinterpret_cast<const char*>(&number), field.kind == Kind::Int32 ? 4 : 8);
      }
    } else if (type == WireType::Delimited &&
               content.size() % (field.kind == Kind::Float ? 4 : 8)) {
      malformed("a packed list ends within a number");
    } else {
      to.append(content);
    }
  }

  static py::object array(Kind kind, const std::string& numbers) {
    const py::dtype type = kind == Kind::Int32   ? py::dtype::of<int32_t>()
                           : kind == Kind::Int64 ? py::dtype::of<int64_t>()
                           : kind == Kind::Float ? py::dtype::of<float>()
                                                 : py::dtype::of<double>();
    py::array result(type, std::vector{py::ssize_t(numbers.size()) / type.itemsize()});
    std::memcpy(result.mutable_data(), numbers.data(), numbers.size());
    return result;
  }

  template <typename Real>
  static py::object real(Bytes content) {
    Real value;
    std::memcpy(&value, content.data(), sizeof value);
    return py::float_(value);
  }

  static py::object scalar(Kind kind, Bytes content) {
    if (kind == Kind::Int32) return py::int_(int32_t(Cursor(content).varint()));
    if (kind == Kind::Int64) return py::int_(int64_t(Cursor(content).varint()));
    if (kind == Kind::Float) return real<float>(content);
    if (kind == Kind::Double) return real<double>(content);
    const auto nbytes = py::ssize_t(content.size());
    PyObject* made = kind == Kind::Text
                         ? PyUnicode_DecodeUTF8(content.data(), nbytes, "backslashreplace")
                         : PyBytes_FromStringAndSize(content.data(), nbytes);
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(made);
  }

  const std::vector<Layout>& layouts_;
  size_t allowance_;
  std::unordered_map<Bytes, py::object> texts_, binaries_;
};

class Decoder {
 public:
  // A field's number, name, kind and role. A kind that is not a scalar's names a message's class.
  using Described = std::tuple<size_t, py::str, std::string, std::string>;
  using Messages = std::vector<std::pair<py::type, std::vector<Described>>>;

  explicit Decoder(const Messages& messages) {
    static const std::unordered_map<std::string, Kind> scalars = {
        {"int32", Kind::Int32},   {"int64", Kind::Int64}, {"float", Kind::Float},
        {"double", Kind::Double}, {"string", Kind::Text}, {"bytes", Kind::Binary}};
    static const std::unordered_map<std::string, Role> roles = {{"single", Role::Single},
                                                                {"repeated", Role::Repeated},
                                                                {"choice", Role::Choice},
                                                                {"deferred", Role::Deferred},
                                                                {"unused", Role::Unused}};
    for (const auto& [type, fields] : messages) {
      by_name_.emplace(type.attr("__name__").cast<std::string>(), by_name_.size());
    }
    for (const auto& [type, fields] : messages) {
      Layout& layout = layouts_.emplace_back(Layout{type, {}, {}});
      for (const auto& [number, name, kind, role] : fields) {
        if (number >= layout.by_number.size()) layout.by_number.resize(number + 1, -1);
        layout.by_number[number] = int(layout.fields.size());
        layout.fields.push_back(
            scalars.contains(kind) ? Field{name, scalars.at(kind), roles.at(role), 0}
                                   : Field{name, Kind::Message, roles.at(role), by_name_.at(kind)});
      }
    }
  }

  py::object decode(const py::type& type, const py::bytes& data, size_t max_messages) const {
    const size_t index = by_name_.at(type.attr("__name__").cast<std::string>());
    const auto bytes = Bytes(data);
    Decoding decoding(layouts_, max_messages);
    decoding.check(index, bytes, 0, true);
    return decoding.message(index, {&bytes, 1});
  }

 private:
  std::vector<Layout> layouts_;
  std::unordered_map<std::string, size_t> by_name_;
};

}  // namespace ortcore::python::protobuf

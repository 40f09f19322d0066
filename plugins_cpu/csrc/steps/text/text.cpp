// Steps that read strings: StringNormalizer, Equal, and those that turn words into their numbers.
#include <algorithm>
#include <array>
#include <unordered_map>

#include "engine/elementwise.h"
#include "engine/frame.h"
#include "engine/hashing.h"
#include "parallel/parallel_for.h"

namespace ortcore::cpu {
namespace {

// The position of each word in a list.
class Vocabulary {
 public:
  static constexpr int64_t kUnknown = -1;

  explicit Vocabulary(const std::vector<std::string>& words) : words_(words) {
    for (size_t n = 0; n < words_.size(); ++n) numbers_[words_[n]] = n;
  }
  Vocabulary(const Vocabulary&) = delete;

  bool empty() const { return words_.empty(); }
  int64_t number_of(std::string_view word) const {
    const auto found = numbers_.find(word);
    return found == numbers_.end() ? kUnknown : found->second;
  }

 private:
  struct Hash {
    size_t operator()(std::string_view word) const {
      return scrambled(std::hash<std::string_view>()(word));
    }
  };

  const std::vector<std::string> words_;
  std::unordered_map<std::string_view, int64_t, Hash> numbers_;
};

// Unless `is_case_sensitive`, the stop words come in lower case.
class StringNormalizer final : public Step {
 public:
  explicit StringNormalizer(const Attributes& attributes)
      : change_(Change(attributes.choice("case_change_action", {"NONE", "LOWER", "UPPER"}))),
        ignores_case_(!attributes.flag("is_case_sensitive")),
        stop_words_(attributes.texts("stopwords")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() != 1 && (x.rank() != 2 || x.shape[0] != 1)) {
      refuse("the input must have the shape [C] or [1, C]");
    }
    Caller& caller = call.frame().caller();
    Text* words = call.scratch<Text>(x.size + 1);
    int64_t count = std::copy_n(x.data<Text>(), x.size, words) - words;
    if (!stop_words_.empty()) {
      if (ignores_case_) caller.change_case(std::span(words, count), false);
      std::string spare;
      count = 0;
      for (int64_t i = 0; i < x.size; ++i) {
        if (stop_words_.number_of(caller.utf8(words[i], spare)) == Vocabulary::kUnknown) {
          words[count++] = x.data<Text>()[i];
        }
      }
    }
    if (change_ != Change::None) {
      caller.change_case(std::span(words, count), change_ == Change::Upper);
    }
    if (count == 0) words[count++] = {};
    Shape shape = x.shape;
    shape[x.rank() - 1] = count;
    std::copy_n(words, count, call.output(0, ElementType::String, shape).data<Text>());
  }

 private:
  enum class Change { None, Lower, Upper };

  Change change_;
  bool ignores_case_;
  Vocabulary stop_words_;
};

struct SameText {
  uint8_t operator()(Text a, Text b) const {
    std::string spares[2];
    return caller->utf8(a, spares[0]) == caller->utf8(b, spares[1]);
  }

  const Caller* caller;
};

void equal_strings(Call& call) {
  for (const size_t index : {0, 1}) call.input_as_is(index).require(ElementType::String);
  const SameText same{&call.frame().caller()};
  run_elementwise(
      call, 2,
      {costly_binary_row<SameText, Text, Text, uint8_t>, ElementType::Bool, &same, kCostlyGrain});
}

// Gives each string's position in `vocabulary`, or -1.
class WordNumbers final : public Step {
 public:
  explicit WordNumbers(const Attributes& attributes)
      : vocabulary_(attributes.texts("vocabulary")) {}

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    const Text* words = x.data<Text>();
    int64_t* y = call.output(0, ElementType::Int64, x.shape).data<int64_t>();
    const Caller& caller = call.frame().caller();
    parallel_for(call.threads(), x.size, kCostlyGrain, [&](int64_t begin, int64_t end) {
      std::string spare;
      for (int64_t i = begin; i < end; ++i) {
        y[i] = vocabulary_.number_of(caller.utf8(words[i], spare));
      }
    });
  }

 private:
  Vocabulary vocabulary_;
};

// WordNumbers(Tokenizer(x)), where a token is a run of the characters of one class, or with
// `single` just one. `members` has a flag for each ASCII character, and then one for all others.
// With `whole_words`, a run counts only if it has RE2's `\b` at both ends.
class TokenNumbers final : public Step {
 public:
  explicit TokenNumbers(const Attributes& attributes)
      : vocabulary_(attributes.texts("vocabulary")),
        padding_(vocabulary_.number_of(attributes.text("pad_value"))),
        shortest_(attributes.integer("mincharnum")),
        single_(attributes.flag("single")),
        whole_words_(attributes.flag("whole_words")),
        marks_(attributes.flag("mark")) {
    const std::vector<int64_t>& members = attributes.integers("members");
    if (members.size() != 129) refuse("the class has ", members.size(), " flags, not 129");
    for (int byte = 0; byte < 256; ++byte) members_[byte] = members[std::min(byte, 128)];
  }

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    std::vector<int64_t> numbers, ends;
    std::string spare;
    int64_t longest = 0;
    for (const Text text : std::span(x.data<Text>(), x.size)) {
      call.poll();
      const size_t before = numbers.size();
      scan(call.frame().caller().utf8(text, spare), numbers);
      longest = std::max<int64_t>(longest, numbers.size() - before);
      ends.push_back(numbers.size());
    }
    const bool marked = marks_ && longest > 0;
    Shape shape = x.shape;
    shape.push_back(longest + 2 * marked);
    Slot& y = call.output(0, ElementType::Int64, shape);
    std::fill_n(y.data<int64_t>(), y.size, padding_);
    for (int64_t row = 0, begin = 0; row < x.size; begin = ends[row++]) {
      int64_t* to = y.data<int64_t>() + row * shape.back();
      if (marked) *to++ = vocabulary_.number_of("\x02");
      to = std::copy(numbers.begin() + begin, numbers.begin() + ends[row], to);
      if (marked) *to = vocabulary_.number_of("\x03");
    }
  }

 private:
  static bool is_in_word(std::string_view text, size_t at) {
    const char c = at < text.size() ? text[at] : ' ';
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
  }

  void scan(std::string_view text, std::vector<int64_t>& numbers) const {
    for (size_t begin = 0, end; begin < text.size(); begin = std::max(end, begin + 1)) {
      int64_t characters = 0;
      for (end = begin; end < text.size() && members_[uint8_t(text[end])]; ++end) {
        const bool starts_character = (text[end] & 0xc0) != 0x80;
        if (starts_character && single_ && characters) break;
        characters += starts_character;
      }
      if (characters == 0 || characters < shortest_) continue;
      if (!whole_words_ || !((begin && is_in_word(text, begin - 1)) || is_in_word(text, end))) {
        numbers.push_back(vocabulary_.number_of(text.substr(begin, end - begin)));
      }
    }
  }

  Vocabulary vocabulary_;
  int64_t padding_, shortest_;
  bool single_, whole_words_, marks_;
  std::array<bool, 256> members_;
};

const Registration kStringNormalizer("StringNormalizer", make<StringNormalizer>);
const Registration kEqualStrings("EqualStrings", equal_strings);
const Registration kWordNumbers("WordNumbers", make<WordNumbers>);
const Registration kTokenNumbers("TokenNumbers", make<TokenNumbers>);

}  // namespace
}  // namespace ortcore::cpu

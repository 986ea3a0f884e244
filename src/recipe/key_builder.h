#pragma once

#include <algorithm>
#include <optional>
#include <type_traits>
#include <utility>

#include "base/error.h"
#include "recipe/schema.h"

// The words in which the schema table is written.
namespace shardtune::recipe {

class KeyBuilder {
 public:
  explicit KeyBuilder(Key key) : key_(std::move(key)) {}
  operator Key() const { return key_; }

  KeyBuilder& at_least(double lowest) { return with(key_.limits.lowest, lowest); }
  KeyBuilder& at_most(double highest) { return with(key_.limits.highest, highest); }
  KeyBuilder& above(double bound) { return at_least(bound).with(key_.limits.excludes_lowest, true); }
  KeyBuilder& below(double bound) { return at_most(bound).with(key_.limits.excludes_highest, true); }
  KeyBuilder& unset_by(std::string word) { return with(key_.unset_word, std::move(word)); }
  KeyBuilder& derived(double (*derive)(const Recipe&)) { return unset_by("auto").with(key_.derive, derive); }
  KeyBuilder& special(std::vector<std::string> texts) { return with(key_.choices, std::move(texts)); }
  KeyBuilder& known_as(std::vector<std::string> names) { return with(key_.known_as, std::move(names)); }
  KeyBuilder& may_change() { return with(key_.may_change, true); }
  KeyBuilder& size(int64_t bytes_per_count = 1) {
    return above(0).at_most(0x1p53).with(key_.type, Type::kSize).with(key_.bytes_per_count, bytes_per_count);
  }
  KeyBuilder& count_with_fractions() { return at_most(std::numeric_limits<int32_t>::max()).with(key_.is_count, true); }
  KeyBuilder& duration() { return with(key_.type, Type::kDuration); }
  KeyBuilder& address() { return with(key_.type, Type::kAddress); }

 private:
  template <typename T>
  KeyBuilder& with(T& property, T value) {
    property = std::move(value);
    return *this;
  }

  Key key_;
};

// A member of Recipe, or a member of one of its members.
template <typename T>
struct Field {
  std::function<T&(Recipe&)> in;

  T of(Recipe recipe) const { return in(recipe); }
};

template <typename... Members>
auto field(Members... path) {
  const auto follow = [=](Recipe& recipe) -> auto& { return (recipe.*....*path); };
  return Field<std::remove_reference_t<std::invoke_result_t<decltype(follow), Recipe&>>>{follow};
}

// How a member's type maps to a Setting. An empty optional, string or list is "not set".
template <typename T>
struct Member {
  using Stored = std::conditional_t<std::is_same_v<T, uint64_t>, int64_t, T>;
  static constexpr Type kType = std::is_same_v<T, bool>          ? Type::kBoolean
                                : std::is_integral_v<T>          ? Type::kInteger
                                : std::is_floating_point_v<T>    ? Type::kNumber
                                : std::is_same_v<T, std::string> ? Type::kText
                                                                 : Type::kNames;

  static Setting load(const T& value) {
    if constexpr (!std::is_arithmetic_v<T>) {
      if (value.empty()) return {};
    }
    return static_cast<Stored>(value);
  }
};

template <typename T>
struct Member<std::optional<T>> : Member<T> {
  static Setting load(const std::optional<T>& value) { return value ? Member<T>::load(*value) : Setting(); }
};

// A key whose type follows from its member's. Numbers are at least 0 unless told otherwise.
template <typename T>
KeyBuilder key(const std::string& name, const Field<T>& place, const std::string& help) {
  Key result{.name = name, .type = Member<T>::kType, .help = help};
  // Products of two counts then fit 64 bits.
  if (result.type == Type::kInteger) result.limits.highest = std::numeric_limits<int32_t>::max();
  result.get = [place](const Recipe& recipe) { return Member<T>::load(place.of(recipe)); };
  result.set = [place](Recipe& recipe, const Setting& setting) {
    const auto* value = std::get_if<typename Member<T>::Stored>(&setting);
    place.in(recipe) = value != nullptr ? T(*value) : T();
  };
  return KeyBuilder(std::move(result));
}

// A key whose words stand for the values of an enumeration.
template <typename T>
KeyBuilder choice(std::string name, const Field<T>& place,
                  const std::vector<std::pair<std::string, std::type_identity_t<T>>>& words, std::string help) {
  using Word = std::pair<std::string, T>;
  Key result{.name = std::move(name), .type = Type::kChoice, .help = std::move(help)};
  for (const Word& word : words) result.choices.push_back(word.first);
  result.get = [place, words](const Recipe& recipe) {
    const auto word = std::ranges::find(words, place.of(recipe), &Word::second);
    expect(word != words.end(), "a word for every value of a choice");
    return Setting(word->first);
  };
  result.set = [place, words](Recipe& recipe, const Setting& setting) {
    place.in(recipe) = std::ranges::find(words, std::get<std::string>(setting), &Word::first)->second;
  };
  return KeyBuilder(std::move(result));
}

}  // namespace shardtune::recipe

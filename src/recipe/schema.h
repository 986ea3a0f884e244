#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "recipe/recipe.h"

// The recipe's keys as data. Reading, checking, writing and the help all come from this one table.
namespace shardtune::recipe {

enum class Type {
  kText,  // A path or a name, taken literally.
  kChoice,
  kBoolean,
  kInteger,
  kSize,      // Bytes, written with a unit.
  kDuration,  // Milliseconds, likewise.
  kAddress,   // Of a server.
  kNumber,
  kNumberPair,
  kNumbers,
  kNames,
  kFileOrFraction,
};

// One key's value. std::monostate is a key that is not set.
using Setting =
    std::variant<std::monostate, std::string, bool, int64_t, double, std::vector<double>, std::vector<std::string>>;

// They hold for each number of a value.
struct Limits {
  double lowest = 0;
  double highest = std::numeric_limits<double>::infinity();
  bool excludes_lowest = false;
  bool excludes_highest = false;
};

struct Key {
  std::string name;  // As in an override: "train.epochs".
  Type type = Type::kText;
  std::string help;
  Limits limits;
  std::string unset_word;             // The word for "not set", such as auto or none, if there is one.
  std::vector<std::string> choices;   // The values of a kChoice, or the texts that mean something special.
  std::vector<std::string> known_as;  // Other tools' names, which are refused with this key as the suggestion.
  int64_t bytes_per_count = 1;        // What a kSize without a unit counts.
  bool is_count = false;              // A kNumber that is written without a point if it is whole.
  bool takes_several = false;         // A key for a text also takes a list of them.
  bool takes_mix = false;             // And maps among them, which a Setting holds as mix_entry_text writes them.
  bool may_change = false;            // A run may continue with another value.

  // The key's place in a Recipe. Its default is what a new Recipe has there.
  std::function<Setting(const Recipe&)> get;
  std::function<void(Recipe&, const Setting&)> set;
  // If present, the key is unset by default, and this gives its value once the other keys are read.
  double (*derive)(const Recipe&) = nullptr;

  std::string_view section() const;  // Empty for a key at the top.
  std::string_view leaf() const;
};

// In the order of the help and of a written recipe, each section's keys together.
std::span<const Key> keys();

const Key* find_key(std::string_view name);
bool is_section(std::string_view name);

// The key that `name` was likely meant to be, or null if none is close in spelling or in meaning.
const Key* likely_key(std::string_view name);

}  // namespace shardtune::recipe

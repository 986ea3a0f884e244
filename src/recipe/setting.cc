#include "recipe/setting.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/environment.h"
#include "base/error.h"
#include "comm/address.h"

namespace shardtune::recipe {
namespace {

template <typename Number>
std::optional<Number> read_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) return std::nullopt;
  return number == 0 ? 0 : number;  // Never -0.
}

// The number, or 0 if there is none, and the unit after it in lower case.
std::pair<double, std::string> split_unit(const std::string& text) {
  const size_t unit_start = text.find_last_of("0123456789.") + 1;
  std::string unit = absl::AsciiStrToLower(text.substr(unit_start));
  std::erase(unit, ' ');
  return {read_number<double>(text.substr(0, unit_start)).value_or(0), unit};
}

// 6GiB, 1.5 GB and 512M. As in `ls` and Docker, a lone letter is a power of 1024.
std::optional<int64_t> read_size(const std::string& text, const Key& key) {
  const auto [number, unit] = split_unit(text);
  double scale = unit == "b" ? 1 : static_cast<double>(key.bytes_per_count);
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string_view rest = std::string_view(unit).substr(1);
    if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib" || rest == "i"))
      return std::nullopt;
    scale = std::pow(rest == "b" ? 1000 : 1024, power + 1);
  }
  const double bytes = number * scale;
  if (bytes < 1 || bytes > key.limits.highest) return std::nullopt;
  return static_cast<int64_t>(bytes);
}

// 500ms, 10s, 1.5min and 2h. A bare number is seconds.
std::optional<int64_t> read_duration(const std::string& text, const Limits& limits) {
  constexpr std::array<std::pair<std::string_view, double>, 6> kUnits = {
      {{"ms", 1}, {"", 1e3}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}}};
  const auto [number, unit] = split_unit(text);
  for (const auto& [name, scale] : kUnits) {
    const double milliseconds = std::round(number * scale);
    if (name == unit && milliseconds >= limits.lowest && milliseconds <= limits.highest)
      return static_cast<int64_t>(milliseconds);
  }
  return std::nullopt;
}

// Finds the choice however it is spelt: FP32 is fp32, False is false and 0.0 is 0.
std::optional<std::string> choice_for(const std::string& text, const Key& key) {
  for (const std::string& choice : key.choices) {
    if (choice == absl::AsciiStrToLower(text) || (read_boolean(choice) && read_boolean(choice) == read_boolean(text)) ||
        (read_number<double>(choice) && read_number<double>(choice) == read_number<double>(text))) {
      return choice;
    }
  }
  return std::nullopt;
}

// A name must come back whole from a list that is written without quotes. Outside a list, a bracket is a slip.
std::optional<Setting> read_names(const Key& key, const std::vector<std::string>& names, bool is_list) {
  if (names == std::vector{key.unset_word}) return Setting();
  const auto is_quote = [](char character) { return character == '\'' || character == '"'; };
  const auto is_name = [&](const std::string& name) {
    return !name.empty() && name != key.unset_word && !is_quote(name.front()) && !is_quote(name.back()) &&
           name.find_first_of(is_list ? ", " : "[], ") == std::string::npos;
  };
  if (names.empty() || !std::ranges::all_of(names, is_name)) return std::nullopt;
  return names;
}

std::optional<Setting> read_texts(std::vector<std::string> texts) {
  if (texts.empty() || std::ranges::count(texts, "") > 0) return std::nullopt;
  for (std::string& text : texts) text = with_home(text);
  return texts;
}

std::optional<Setting> read_numbers(const Key& key, const std::vector<std::string>& texts) {
  if (key.type == Type::kNumbers && texts == std::vector{key.unset_word}) return Setting();
  if (texts.empty() || (key.type == Type::kNumberPair && texts.size() != 2)) return std::nullopt;
  std::vector<double> numbers;
  for (const std::string& text : texts) {
    const std::optional<double> number = number_within(text, key.limits);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<Setting> read_value(const Assignment& assignment) {
  const Key& key = *assignment.key;
  if (key.type == Type::kNames) return read_names(key, assignment.texts, assignment.is_list);
  if (key.type == Type::kNumberPair || key.type == Type::kNumbers) return read_numbers(key, assignment.texts);
  if (assignment.is_list && key.takes_several) return read_texts(assignment.texts);
  if (assignment.is_list || assignment.texts[0].empty()) return std::nullopt;
  const std::string& text = assignment.texts[0];
  // A column may well be named Auto.
  if ((key.type == Type::kText ? text : absl::AsciiStrToLower(text)) == key.unset_word) return Setting();
  if (key.type == Type::kChoice) return choice_for(text, key);
  if (key.type == Type::kBoolean) return read_boolean(text);
  if (key.type == Type::kInteger) return integer_within(text, key.limits);
  if (key.type == Type::kSize) return read_size(text, key);
  if (key.type == Type::kDuration) return read_duration(text, key.limits);
  if (key.type == Type::kAddress && comm::Address::parse(text).value_or(comm::Address()).port == 0) return std::nullopt;
  if (key.type == Type::kNumber || (key.type == Type::kFileOrFraction && read_number<double>(text))) {
    return number_within(text, key.limits);
  }
  return with_home(text);
}

// Upper limits this high only guard against overflow, and are named only to those who pass them.
constexpr double kUnremarkableLimit = 1e9;

std::string describe(const Limits& limits) {
  std::string text = fmt::format("{} {}", limits.excludes_lowest ? "above" : "at least", limits.lowest);
  if (limits.highest >= kUnremarkableLimit) return text;
  return fmt::format("{} and {} {}", text, limits.excludes_highest ? "below" : "at most", limits.highest);
}

std::string describe_type(const Key& key) {
  switch (key.type) {
    case Type::kText:
      return "a path or a name";
    case Type::kBoolean:
      return "true or false";
    case Type::kInteger:
      return fmt::format("a whole number ({})", describe(key.limits));
    case Type::kSize:
      return "a size such as 6GiB";
    case Type::kDuration:
      return fmt::format("a time such as 10s (from {}ms to {}h)", key.limits.lowest,
                         std::floor(key.limits.highest / 3600e3));
    case Type::kAddress:
      return "an address such as http://HOST:29510";
    case Type::kNumber:
      return fmt::format("a number ({})", describe(key.limits));
    case Type::kNumberPair:
      return fmt::format("two numbers as [a,b] ({})", describe(key.limits));
    case Type::kNumbers:
      return fmt::format("numbers as [a,b] ({})", describe(key.limits));
    case Type::kNames:
      return "a name, or several as [a,b]";
    case Type::kFileOrFraction:
      return fmt::format("a file, or a fraction ({})", describe(key.limits));
    case Type::kChoice:
      break;
  }
  return "";
}

}  // namespace

std::string with_home(const std::string& text) {
  const std::optional<std::string> home = environment_variable("HOME");
  return home && text.starts_with("~/") ? *home + text.substr(1) : text;
}

// YAML 1.1, which PyYAML follows, has the longer list.
std::optional<bool> read_boolean(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<double> number_within(const std::string& text, const Limits& limits) {
  const std::optional<double> number = read_number<double>(text);
  if (!number) return std::nullopt;
  const bool high_enough = limits.excludes_lowest ? *number > limits.lowest : *number >= limits.lowest;
  const bool low_enough = limits.excludes_highest ? *number < limits.highest : *number <= limits.highest;
  return high_enough && low_enough ? number : std::nullopt;
}

// 1e3 and 2.0 are whole numbers too.
std::optional<int64_t> integer_within(const std::string& text, const Limits& limits) {
  const std::optional<double> number = number_within(text, limits);
  if (!number || *number != std::floor(*number)) return std::nullopt;
  return std::abs(*number) < 0x1p53 ? static_cast<int64_t>(*number) : read_number<int64_t>(text);
}

Setting parse_setting(const Assignment& assignment) {
  if (std::optional<Setting> setting = read_value(assignment)) return *std::move(setting);
  const Key& key = *assignment.key;
  const std::string items = fmt::format("{}", fmt::join(assignment.texts, ","));
  const std::string given = assignment.is_list ? "[" + items + "]" : items;
  if (given.empty()) {
    throw InputError("{}: {} has no value; give it {}, or leave it out", assignment.place, key.name,
                     accepted_values(key));
  }
  if ((key.type == Type::kInteger || key.is_count) && read_number<double>(given) >= key.limits.highest) {
    throw InputError("{}: {} is '{}', which is too large; the limit is {:.0f}", assignment.place, key.name, given,
                     key.limits.highest);
  }
  throw InputError("{}: {} is '{}', but must be {}", assignment.place, key.name, given, accepted_values(key));
}

std::string accepted_values(const Key& key) {
  std::vector<std::string> options = key.choices;
  if (!key.unset_word.empty()) options.insert(options.begin(), key.unset_word);
  if (key.type != Type::kChoice) options.push_back(describe_type(key));
  const std::string last = options.back();
  options.pop_back();
  const bool last_has_or = last.find(" or ") != std::string::npos;
  return options.empty() ? last : fmt::format("{}{} {}", fmt::join(options, ", "), last_has_or ? "," : " or", last);
}

}  // namespace shardtune::recipe

// Recipes as YAML that gives the same types under YAML 1.1 (PyYAML) and 1.2. yaml-cpp's emitter does not see to that:
// it writes the rate 1e-05 and the column "007" in forms that PyYAML reads as a string and as a number.
#include "recipe/write.h"

#include <absl/strings/match.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

#include "recipe/list_text.h"
#include "recipe/mix_entry.h"

namespace shardtune::recipe {
namespace {

bool needs_no_quotes(std::string_view text) {
  constexpr std::array kReserved = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"};
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.' || c == '/';
  };
  const auto is_text = [&](std::string_view word) { return absl::EqualsIgnoreCase(text, word); };
  return !text.empty() && (std::isalpha(static_cast<unsigned char>(text[0])) != 0 || text[0] == '/') &&
         std::ranges::all_of(text, is_plain) && std::ranges::none_of(kReserved, is_text);
}

// The code and size of the character that starts `text`, if YAML forbids it or takes it for a line break.
std::optional<std::pair<int, size_t>> unprintable_at(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0; };
  if (byte(0) < 0x20 || byte(0) == 0x7F) return {{byte(0), 1}};
  if (byte(0) == 0xC2 && byte(1) >= 0x80 && byte(1) < 0xA0) return {{byte(1), 2}};
  for (const std::string_view character : {"\u2028", "\u2029", "\uFEFF", "\xEF\xBF\xBE", "\xEF\xBF\xBF"}) {
    if (text.starts_with(character)) return {{(byte(0) & 0xF) << 12 | (byte(1) & 0x3F) << 6 | (byte(2) & 0x3F), 3}};
  }
  return std::nullopt;
}

std::string exact_size(int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes % 1024 == 0 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{}{}", bytes, kUnits[unit]);
}

std::string exact_duration(int64_t milliseconds) {
  if (milliseconds % 1000 != 0) return fmt::format("{}ms", milliseconds);
  return milliseconds % 60'000 == 0 ? fmt::format("{}min", milliseconds / 60'000)
                                    : fmt::format("{}s", milliseconds / 1000);
}

struct YamlText {
  std::string operator()(std::monostate /*unset*/) const { return key.unset_word; }
  std::string operator()(bool flag) const { return flag ? "true" : "false"; }
  std::string operator()(int64_t integer) const {
    if (key.type == Type::kDuration) return exact_duration(integer);
    return key.type == Type::kSize ? exact_size(integer) : std::to_string(integer);
  }

  std::string operator()(double number) const {
    if (key.is_count && number == std::floor(number)) return fmt::format("{:.0f}", number);
    std::string text = fmt::format("{}", number);
    if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
    return text;
  }

  std::string operator()(const std::string& text) const {
    if (!quotes || needs_no_quotes(text)) return text;
    std::string quoted = "\"";
    for (std::string_view rest = text; !rest.empty();) {
      if (const auto character = unprintable_at(rest)) {
        quoted += fmt::format("\\u{:04x}", character->first);
        rest.remove_prefix(character->second);
      } else {
        if (rest[0] == '"' || rest[0] == '\\') quoted += '\\';
        quoted += rest[0];
        rest.remove_prefix(1);
      }
    }
    return quoted + '"';
  }

  template <typename T>
  std::string operator()(const std::vector<T>& items) const {
    std::vector<std::string> texts(items.size());
    if constexpr (std::is_same_v<T, std::string>) {
      if (key.takes_mix && std::ranges::all_of(items, is_mix_entry)) return fmt::format("[{}]", fmt::join(items, ", "));
    }
    std::ranges::transform(items, texts.begin(), *this);
    return quotes || !key.takes_several ? fmt::format("[{}]", fmt::join(texts, ", ")) : list_text(texts, ", ");
  }

  const Key& key;
  bool quotes = true;
};

std::string value_text(const Key& key, const Recipe& recipe) { return std::visit(YamlText{key}, key.get(recipe)); }

}  // namespace

std::string yaml_text(const std::string& text) { return YamlText{Key()}(text); }

std::string yaml_text(const Key& key, const Setting& setting) { return std::visit(YamlText{key}, setting); }

std::string on_one_line(std::string_view text) {
  std::string line;
  while (!text.empty()) {
    const auto character = unprintable_at(text);
    line += !character ? std::string(1, text[0]) : text[0] == '\n' ? "\\n" : fmt::format("\\u{:04x}", character->first);
    text.remove_prefix(character ? character->second : 1);
  }
  return line;
}

std::string default_text(const Key& key) { return key.derive != nullptr ? key.unset_word : value_text(key, Recipe()); }

std::vector<KeyValue> key_values(const Recipe& recipe) {
  std::vector<KeyValue> all;
  all.reserve(keys().size());
  for (const Key& key : keys())
    all.push_back({key.name, std::visit(YamlText{key, /*quotes=*/false}, key.get(recipe)), key.may_change});
  return all;
}

std::string to_yaml(const Recipe& recipe) {
  std::string yaml;
  std::string_view section;
  for (const Key& key : keys()) {
    const std::string value = value_text(key, recipe);
    if (value.empty()) continue;
    if (key.section() != section && !key.section().empty()) yaml += fmt::format("{}:\n", key.section());
    section = key.section();
    yaml += fmt::format("{}{}: {}\n", section.empty() ? "" : "  ", key.leaf(), value);
  }
  return yaml;
}

}  // namespace shardtune::recipe

// The schema table for people: as text for --help, and as Markdown.
#include <fmt/format.h>

#include "recipe/schema.h"
#include "recipe/setting.h"
#include "recipe/write.h"

namespace shardtune::recipe {
namespace {

std::string wrapped(std::string_view text, size_t margin) {
  constexpr size_t kWidth = 100;
  std::string out;
  while (text.size() > kWidth - margin) {
    const size_t space = text.rfind(' ', kWidth - margin);
    if (space == std::string_view::npos) break;
    out += fmt::format("{}\n{:{}}", text.substr(0, space), "", margin);
    text.remove_prefix(space + 1);
  }
  return out.append(text);
}

std::string help_entry(std::string_view label, std::string_view text) {
  constexpr size_t kMargin = 36;
  return fmt::format("  {:{}} {}\n", label, kMargin - 3, wrapped(text, kMargin));
}

std::string markdown(std::string_view text) {
  std::string out;
  for (const char c : text) {
    if (c == '<' || c == '|') out += '\\';
    out += c;
  }
  return out;
}

}  // namespace

std::string keys_help() {
  std::string text = "Recipe keys with their defaults. Set them in RECIPE or as key=value:\n";
  for (const Key& key : keys()) {
    std::string fallback = default_text(key);
    std::erase(fallback, ' ');  // So that a list is one argument.
    // For the other types, the default and the help show what to write.
    const std::string values = key.type == Type::kChoice ? fmt::format(" One of {}.", accepted_values(key)) : "";
    text += help_entry(fallback.empty() ? key.name : key.name + "=" + fallback, key.help + values);
  }
  return text;
}

std::string keys_reference() {
  std::string text = "| Key | Default | Values | Meaning |\n| --- | --- | --- | --- |\n";
  for (const Key& key : keys()) {
    const std::string fallback = default_text(key);
    text += fmt::format("| `{}` | {} | {} | {} |\n", key.name, fallback.empty() ? "no default" : "`" + fallback + "`",
                        accepted_values(key), markdown(key.help));
  }
  return text;
}

}  // namespace shardtune::recipe

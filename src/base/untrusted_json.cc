#include "base/untrusted_json.h"

#include "base/error.h"
#include "base/json.h"
#include "base/quantity.h"

namespace shardtune {
namespace {

constexpr int kDeepestNesting = 64;
constexpr int64_t kMostSettingsBytes = int64_t{16} << 20;
constexpr int64_t kMostSettingsValues = 100'000;
constexpr int64_t kMostTableBytes = int64_t{64} << 20;
constexpr int64_t kMostTableValues = 1'000'000;

template <typename Value>
Value parse_object(std::string_view text, const std::string& origin, int64_t most_values) {
  if (!is_modest_json(text, most_values)) {
    throw InputError("{} has too many values, or nests them too deeply; use another copy of the model", origin);
  }
  try {
    Value value = Value::parse(text);
    if (value.is_object()) return value;
    throw InputError("{}: expected a JSON object but found {}; replace the file", origin, value.type_name());
  } catch (const Json::exception& error) {
    throw InputError("{}: {:.300}; repair the file or fetch it again", origin, json_error_text(error));
  }
}

}  // namespace

bool is_modest_json(std::string_view text, int64_t most_values) {
  int64_t values = 0;
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      at += c == '\\' ? 1 : 0;
      continue;
    }
    const bool opens = c == '[' || c == '{';
    depth += opens ? 1 : c == ']' || c == '}' ? -1 : 0;
    values += opens || c == ',' ? 1 : 0;
    if (depth > kDeepestNesting || values > most_values) return false;
  }
  return true;
}

std::string read_bounded_file(const fs::path& path, int64_t most_bytes) {
  std::error_code absent;
  if (fs::is_other(path, absent)) {
    throw InputError("{} is a device or a pipe, not a file; use another copy of the model", path.string());
  }
  const File file(path, File::Mode::kRead);
  if (file.size() > most_bytes) {
    throw InputError("{} has {}, and no such file has over {}; use another copy of the model", path.string(),
                     format_bytes(file.size()), format_bytes(most_bytes));
  }
  std::string contents(file.size(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

Json parse_settings(std::string_view text, const std::string& origin) {
  return parse_object<Json>(text, origin, kMostSettingsValues);
}

Json read_settings(const fs::path& path) { return parse_settings(read_bounded_file(path, kMostSettingsBytes), path); }

nlohmann::json parse_large_table(std::string_view text, const std::string& origin) {
  return parse_object<nlohmann::json>(text, origin, kMostTableValues);
}

nlohmann::json read_large_table(const fs::path& path) {
  return parse_large_table(read_bounded_file(path, kMostTableBytes), path);
}

}  // namespace shardtune

#include "base/untrusted_json.h"

#include <algorithm>
#include <array>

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

// Stops the parser at the first value over a limit. The library's parser callback would be shorter, but takes quadratic
// time over a list of objects.
class LimitChecker final : public nlohmann::json_sax<Json> {
 public:
  explicit LimitChecker(int64_t most_values) : values_left_(most_values) {}

  bool is_malformed() const { return is_malformed_; }

  bool null() override { return count_value(); }
  bool boolean(bool /*value*/) override { return count_value(); }
  bool number_integer(number_integer_t /*value*/) override { return count_value(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count_value(); }
  bool number_float(number_float_t /*value*/, const string_t& /*spelling*/) override { return count_value(); }
  bool string(string_t& /*value*/) override { return count_value(); }
  bool binary(binary_t& /*value*/) override { return count_value(); }
  bool key(string_t& /*name*/) override { return true; }
  bool start_object(size_t size) override { return start_array(size); }
  bool end_object() override { return end_array(); }
  bool start_array(size_t /*size*/) override { return count_value() && ++depth_ <= kDeepestNesting; }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    is_malformed_ = true;
    return false;
  }

 private:
  // The outermost value only holds the others.
  bool count_value() { return depth_ == 0 || --values_left_ >= 0; }

  int64_t values_left_;
  int depth_ = 0;
  bool is_malformed_ = false;
};

// Python writes a number that is not finite as a bare word, which is not JSON. transformers 5 writes and reads it as
// {"__float__": "Infinity"}, so in that form it also survives being written back.
std::string with_tagged_floats(std::string_view text) {
  constexpr std::array<std::string_view, 3> kWords = {"Infinity", "-Infinity", "NaN"};
  std::string tagged;
  bool in_string = false;
  while (!text.empty()) {
    const auto* const word = std::ranges::find_if(kWords, [&](std::string_view one) { return text.starts_with(one); });
    if (!in_string && word != kWords.end()) {
      tagged += fmt::format(R"({{"__float__": "{}"}})", *word);
      text.remove_prefix(word->size());
      continue;
    }
    if (text.front() == '"') in_string = !in_string;
    const std::string_view next = text.substr(0, in_string && text.front() == '\\' ? 2 : 1);
    tagged += next;
    text.remove_prefix(next.size());
  }
  return tagged;
}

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

JsonCheck check_json(std::string_view text, int64_t most_values) {
  LimitChecker checker(most_values);
  if (Json::sax_parse(text, &checker)) return JsonCheck::kSound;
  return checker.is_malformed() ? JsonCheck::kMalformed : JsonCheck::kTooLarge;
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
  return parse_object<Json>(with_tagged_floats(text), origin, kMostSettingsValues);
}

Json read_settings(const fs::path& path) { return parse_settings(read_bounded_file(path, kMostSettingsBytes), path); }

nlohmann::json parse_large_table(std::string_view text, const std::string& origin) {
  return parse_object<nlohmann::json>(text, origin, kMostTableValues);
}

nlohmann::json read_large_table(const fs::path& path) {
  return parse_large_table(read_bounded_file(path, kMostTableBytes), path);
}

}  // namespace shardtune

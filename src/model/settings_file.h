#pragma once

#include <optional>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "base/untrusted_json.h"

namespace shardtune::model {

// An object in a JSON settings file, whose errors name the file and the key. Null counts as absent.
class Settings {
 public:
  explicit Settings(const fs::path& file) : Settings(read_settings(file), file.string(), "") {}
  // `origin` stands for the file in messages.
  Settings(Json json, std::string origin) : Settings(std::move(json), std::move(origin), "") {}

  const Json& json() const { return json_; }
  bool has(const std::string& key) const { return json_.contains(key) && !json_[key].is_null(); }

  // For the keys that are not there at all.
  void add_defaults(const Json& defaults) {
    for (const auto& [key, value] : defaults.items()) json_.emplace(key, Json(value));
  }

  Settings section(const std::string& key) const {
    return {get(key, &Json::is_object, "an object", {Json::object()}), file_, prefix_ + key + "."};
  }
  std::string text(const std::string& key, std::optional<std::string_view> fallback = {}) const {
    if (fallback && !has(key)) return std::string(*fallback);
    return get(key, &Json::is_string, "text", {});
  }
  bool flag(const std::string& key, bool fallback) const {
    return get(key, &Json::is_boolean, "true or false", {fallback});
  }

  double number(const std::string& key, const std::optional<Json>& fallback = {}) const {
    const double value = get(key, &Json::is_number, "a number", fallback);
    if (value < 0) fail(key, "must not be negative");
    return value;
  }
  double positive(const std::string& key, const std::optional<Json>& fallback = {}) const {
    const double value = number(key, fallback);
    if (value == 0) fail(key, "must be above 0");
    return value;
  }
  int64_t size(const std::string& key, const std::optional<Json>& fallback = {}) const {
    const int64_t value = get(key, &Json::is_number_integer, "a whole number", fallback);
    if (value < 1 || value > kLargestSize)
      fail(key, fmt::format("is {} but must be from 1 to {}", value, kLargestSize));
    return value;
  }

  int64_t count(const std::string& key, int64_t fallback) const {  // As `size`, but it may be 0.
    return has(key) && json_[key] != 0 ? size(key) : has(key) ? 0 : fallback;
  }

  // transformers takes some settings under two keys.
  const char* either(const char* key, const char* other) const { return has(key) || !has(other) ? key : other; }

  [[noreturn]] void fail(const std::string& key, std::string_view problem) const {
    throw InputError("{}: `{}{}` {}", file_, prefix_, key, problem);
  }

 private:
  static constexpr int64_t kLargestSize = 1 << 24;

  Settings(Json json, std::string file, std::string prefix)
      : json_(std::move(json)), file_(std::move(file)), prefix_(std::move(prefix)) {}

  Json get(const std::string& key, bool (Json::*is_right)() const, std::string_view kind,
           const std::optional<Json>& fallback) const {
    if (!has(key)) {
      if (!fallback) fail(key, fmt::format("is missing; set it to {}", kind));
      return *fallback;
    }
    if (!(json_[key].*is_right)()) fail(key, fmt::format("is {} but must be {}", json_[key].dump(), kind));
    return json_[key];
  }

  Json json_;
  std::string file_;
  std::string prefix_;
};

}  // namespace shardtune::model

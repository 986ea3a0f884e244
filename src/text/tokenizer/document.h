#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/file.h"
#include "text/tokenizer.h"
#include "text/tokenizer/flat_containers.h"

namespace shardtune::text::tokenizer {

// Sixteen times the largest vocabulary in use, and small enough to index tables by id.
inline constexpr TokenId kMaxTokenId = (1 << 22) - 1;

// A value in one of the tokenizer's JSON files. Reading it as the wrong type is an InputError that names the file and
// the key. An absent key reads as null.
class Field {
 public:
  Field(std::shared_ptr<const nlohmann::json> value, std::string file, std::string path = "");

  Field operator[](std::string_view key) const;
  bool has(std::string_view key) const;  // Even if its value is null.

  bool is_null() const;
  bool is_string() const;
  bool is_object() const;

  const std::string& string() const;
  std::string string_or(std::string_view fallback) const;
  char32_t character() const;  // A string of one.
  bool boolean() const;
  bool boolean_or(bool fallback) const;
  double number() const;
  int32_t integer() const;  // From 0 to kMaxTokenId.

  std::vector<Field> items() const;
  std::vector<std::pair<std::string, Field>> members() const;  // Sorted by key.

  Field edited(const std::function<void(nlohmann::json&)>& edit) const;  // A copy, which must be of an object.

  std::string place() const;  // "tokenizer.json: model.vocab"
  [[noreturn]] void fail(std::string_view problem) const;
  // For a string that names none of the choices that `supported` lists.
  [[noreturn]] void fail_unsupported(std::string_view supported) const;

 private:
  Field child(const nlohmann::json& value, std::string path) const;
  void require(bool holds, std::string_view expected) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string file_;
  std::string path_;
};

// A JSON file. The two large tables of a `tokenizer.json` are kept apart, and appear empty under `root`.
struct Document {
  Field root;
  StringList tokens;           // The keys of model.vocab...
  std::vector<TokenId> ids;    // ...and its values.
  std::vector<double> scores;  // Only if model.vocab is Unigram's list, in which a token's id is its place.
  StringList merges;           // Left, right, left, right...
};

Document read_document(const fs::path& path);
Document parse_document(const std::string& text, const std::string& origin);

// An absent file reads as an empty object.
Field read_optional_object(const fs::path& path);

}  // namespace shardtune::text::tokenizer

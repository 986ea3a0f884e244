#include "text/tokenizer/document.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/json.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {
namespace {

using Value = nlohmann::json;

// Bounds the recursion through nested Sequence components.
constexpr size_t kMaxDepth = 64;

[[noreturn]] void fail_at(std::string_view place, std::string_view problem) {
  throw InputError("{}: {}; repair the file or fetch it again", place, problem);
}

bool is_id(const Value& value) { return value.is_number_unsigned() && value.get<uint64_t>() <= kMaxTokenId; }

// The `tokenizers` library rounds a number's digits to a double and then scales that by a power of ten, which often
// misses the nearest double by one. That last bit decides between paths whose scores would otherwise tie.
double as_tokenizers_reads(std::string_view spelling, double nearest) {
  const size_t mark = std::min(spelling.find_first_of("eE"), spelling.size());
  int64_t exponent =
      mark < spelling.size() ? std::strtoll(std::string(spelling.substr(mark + 1)).c_str(), nullptr, 10) : 0;
  if (exponent < -100 || exponent > 100) return nearest;
  uint64_t digits = 0;
  bool in_fraction = false;
  bool is_full = false;
  for (const char character : spelling.substr(0, mark)) {
    in_fraction |= character == '.';
    if (character == '.' || character == '-') continue;
    const uint64_t digit = character - '0';
    is_full |= digits > (UINT64_MAX - digit) / 10;
    if (!is_full) digits = 10 * digits + digit;
    exponent += static_cast<int>(is_full) - static_cast<int>(in_fraction);
  }
  const double power = std::strtod(fmt::format("1e{}", std::abs(exponent)).c_str(), nullptr);  // pow misrounds 1e23.
  const auto whole = static_cast<double>(digits);
  return std::copysign(exponent < 0 ? whole / power : whole * power, nearest);
}

// Receives the parser's events. As a tree, the vocabulary and the merges would take many times the file's size.
class DocumentBuilder {
 public:
  DocumentBuilder(std::string file, Value& root, Document& document)
      : file_(std::move(file)), root_(root), document_(document) {}

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(int64_t value) { return scalar(value); }
  bool number_unsigned(uint64_t value) { return scalar(value); }
  bool number_float(double value, const std::string& spelling) {
    return scalar(state_ == State::kPiece ? as_tokenizers_reads(spelling, value) : value);
  }
  bool binary(Value::binary_t& /*bytes*/) { return scalar(nullptr); }

  bool string(std::string& text) {
    if (state_ == State::kMerges) return add_merge_line(text);
    if (state_ == State::kPiece && pair_size_ == 0) {
      pair_[pair_size_++] = text;
      return true;
    }
    if (state_ != State::kMergePair) return scalar(text);
    if (++pair_size_ > 2) fail_in_table();
    pair_[pair_size_ - 1] = text;
    return true;
  }

  bool key(std::string& name) {
    key_ = name;
    return true;
  }

  bool start_object(size_t /*size*/) { return open(Value::object(), "vocab", State::kVocabulary); }

  bool start_array(size_t /*size*/) {
    if (state_ != State::kMerges && state_ != State::kPieces) {
      return key_ == "vocab" ? open(Value::array(), "vocab", State::kPieces)
                             : open(Value::array(), "merges", State::kMerges);
    }
    state_ = state_ == State::kMerges ? State::kMergePair : State::kPiece;
    pair_size_ = 0;
    return true;
  }

  bool end_object() {
    state_ = State::kTree;
    open_.pop_back();
    return true;
  }

  bool end_array() {
    if (state_ != State::kMergePair && state_ != State::kPiece) return end_object();
    if (pair_size_ != 2) fail_in_table();
    if (state_ == State::kPiece) return add_piece();
    state_ = State::kMerges;
    return add_merge(pair_[0], pair_[1]);
  }

  bool parse_error(size_t /*byte*/, const std::string& /*token*/, const Value::exception& error) {
    fail_at(file_, json_error_text(error));
  }

 private:
  enum class State { kTree, kVocabulary, kPieces, kPiece, kMerges, kMergePair };

  bool scalar(Value value) {
    if (state_ == State::kVocabulary && is_id(value)) {
      document_.tokens.push_back(key_);
      document_.ids.push_back(value.get<TokenId>());
    } else if (state_ == State::kPiece && pair_size_ == 1 && value.is_number()) {
      score_ = value.get<double>();
      ++pair_size_;
    } else {
      add_to_tree(std::move(value));
    }
    return true;
  }

  bool open(Value container, std::string_view table_key, State table) {
    if (open_.size() == kMaxDepth) fail_at(file_, fmt::format("nested more than {} levels deep", kMaxDepth));
    const bool is_table = open_.size() == 2 && in_model_ && open_.back()->is_object() && key_ == table_key;
    if (open_.size() == 1) in_model_ = key_ == "model";
    open_.push_back(&add_to_tree(std::move(container)));
    if (is_table) state_ = table;
    return true;
  }

  Value& add_to_tree(Value value) {
    if (state_ != State::kTree) fail_in_table();
    if (open_.empty()) return root_ = std::move(value);
    Value& parent = *open_.back();
    return parent.is_object() ? parent[key_] = std::move(value) : parent.emplace_back(std::move(value));
  }

  bool add_piece() {
    const auto id = static_cast<TokenId>(document_.ids.size());
    if (id > kMaxTokenId) fail_at(file_ + ": model.vocab", fmt::format("has over {} tokens", id));
    document_.tokens.push_back(pair_[0]);
    document_.ids.push_back(id);
    document_.scores.push_back(score_);
    state_ = State::kPieces;
    return true;
  }

  bool add_merge_line(std::string_view line) {
    if (line.starts_with("#version")) return true;
    if (std::ranges::count(line, ' ') != 1) fail_in_table();
    const size_t space = line.find(' ');
    return add_merge(line.substr(0, space), line.substr(space + 1));
  }

  bool add_merge(std::string_view left, std::string_view right) {
    document_.merges.push_back(left);
    document_.merges.push_back(right);
    return true;
  }

  [[noreturn]] void fail_in_table() const {
    if (state_ == State::kVocabulary) {
      fail_at(file_ + ": model.vocab",
              fmt::format("the id of {:?} is not a whole number from 0 to {}", key_, kMaxTokenId));
    }
    if (state_ == State::kPieces || state_ == State::kPiece) {
      fail_at(fmt::format("{}: model.vocab[{}]", file_, document_.scores.size()),
              R"(expected a token and its score, as ["a", -1.5])");
    }
    fail_at(fmt::format("{}: model.merges[{}]", file_, document_.merges.size() / 2),
            R"(expected two tokens, as "a b" or ["a", "b"])");
  }

  std::string file_;
  Value& root_;
  Document& document_;
  std::vector<Value*> open_;
  std::string key_;
  bool in_model_ = false;
  State state_ = State::kTree;
  std::array<std::string, 2> pair_;
  size_t pair_size_ = 0;
  double score_ = 0;
};

}  // namespace

Field::Field(std::shared_ptr<const Value> value, std::string file, std::string path)
    : value_(std::move(value)), file_(std::move(file)), path_(std::move(path)) {}

Field Field::child(const Value& value, std::string path) const { return {{value_, &value}, file_, std::move(path)}; }

Field Field::operator[](std::string_view key) const {
  static const Value kNull;
  return child(has(key) ? value_->at(key) : kNull, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key));
}

bool Field::has(std::string_view key) const {
  require(is_object(), "an object");
  return value_->contains(key);
}

bool Field::is_null() const { return value_->is_null(); }
bool Field::is_string() const { return value_->is_string(); }
bool Field::is_object() const { return value_->is_object(); }

const std::string& Field::string() const {
  require(is_string(), "a string");
  return value_->get_ref<const std::string&>();
}

std::string Field::string_or(std::string_view fallback) const { return is_null() ? std::string(fallback) : string(); }

char32_t Field::character() const {
  const std::string& text = string();
  require(!text.empty() && character_at(text, 0).end == text.size(), "one character");
  return character_at(text, 0).code;
}

bool Field::boolean() const {
  require(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

bool Field::boolean_or(bool fallback) const { return is_null() ? fallback : boolean(); }

double Field::number() const {
  require(value_->is_number(), "a number");
  return value_->get<double>();
}

int32_t Field::integer() const {
  require(is_id(*value_), fmt::format("a whole number from 0 to {}", kMaxTokenId));
  return value_->get<int32_t>();
}

std::vector<Field> Field::items() const {
  require(value_->is_array(), "an array");
  std::vector<Field> fields;
  fields.reserve(value_->size());
  for (const Value& item : *value_) fields.push_back(child(item, fmt::format("{}[{}]", path_, fields.size())));
  return fields;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  require(is_object(), "an object");
  std::vector<std::pair<std::string, Field>> fields;
  for (const auto& [key, value] : value_->get_ref<const Value::object_t&>()) fields.emplace_back(key, (*this)[key]);
  return fields;
}

Field Field::edited(const std::function<void(nlohmann::json&)>& edit) const {
  require(is_object(), "an object");
  auto copy = std::make_shared<nlohmann::json>(*value_);
  edit(*copy);
  return {std::move(copy), file_, path_};
}

std::string Field::place() const { return path_.empty() ? file_ : file_ + ": " + path_; }

void Field::fail(std::string_view problem) const { fail_at(place(), problem); }

void Field::fail_unsupported(std::string_view supported) const {
  throw InputError("{}: {:?} is not supported; use a tokenizer with {}", place(), string(), supported);
}

void Field::require(bool holds, std::string_view expected) const {
  if (holds) return;
  if (value_->is_structured()) fail(fmt::format("expected {} but found an {}", expected, value_->type_name()));
  fail(fmt::format("expected {} but found {:.60}", expected, is_null() ? "nothing" : value_->dump()));
}

Document read_document(const fs::path& path) { return parse_document(read_file(path), path.string()); }

Document parse_document(const std::string& text, const std::string& origin) {
  const auto root = std::make_shared<Value>();
  Document document{.root = Field(root, origin)};
  DocumentBuilder builder(origin, *root, document);
  Value::sax_parse(text, &builder);
  // The oldest files do not say their model's type, but only Unigram has scores.
  if (!document.scores.empty() && root->at("model").is_object()) root->at("model").emplace("type", "Unigram");
  return document;
}

Field read_optional_object(const fs::path& path) {
  std::error_code unreadable;
  if (fs::symlink_status(path, unreadable).type() != fs::file_type::not_found) return read_document(path).root;
  return {std::make_shared<Value>(Value::object()), path.string()};
}

}  // namespace shardtune::text::tokenizer

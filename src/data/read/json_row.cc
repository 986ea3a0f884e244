#include "data/read/json_row.h"

#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "data/read/row_limits.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

class RowBuilder final : public nlohmann::json_sax<Json> {
 public:
  explicit RowBuilder(size_t depth) : depth_(depth) {}

  Json take() { return std::move(row_); }
  std::vector<std::string> take_spelt_numbers() { return std::move(spelt_numbers_); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& spelling) override {
    const bool in_object = !open_.empty() && open_.back()->is_object();
    const bool is_text = in_object && (level() == 1 || ((key_ == "content" || is_sharegpt_value()) && level() == 3));
    if (in_object && level() == 1) spelt_numbers_.push_back(key_);
    return is_text ? add(spelling) : add(value);
  }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool key(string_t& name) override {
    if (open_.size() == 1 && row_.contains(name)) throw InputError("the key {} occurs twice; keep one", excerpt(name));
    if (open_.back()->size() == kMaxKeys) throw InputError("an object has over {} keys; leave some out", kMaxKeys);
    key_ = std::move(name);
    return true;
  }
  bool start_object(size_t /*size*/) override { return open(Json::object()); }
  bool start_array(size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& error) override {
    // Keep only the cause: the library counts lines from the row's start, and quotes tokens of any length.
    std::string cause = json_error_text(error);
    if (const size_t dash = cause.find(" - "); dash != std::string::npos) cause.erase(0, dash + 3);
    cause = cause.substr(0, cause.find("; last read"));
    throw InputError("bad JSON at byte {} of the row ({:.200}); each row must be one complete JSON object", position,
                     cause);
  }

 private:
  size_t level() const { return depth_ + open_.size(); }
  bool is_sharegpt_value() const { return key_ == "value" && open_.back()->contains("from"); }

  Json& next_slot() {
    if (open_.empty()) return row_;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }
  bool add(Json value) {
    next_slot() = std::move(value);
    return true;
  }
  bool open(Json container) {
    if (open_.size() == kMaxDepth) throw InputError("the JSON is nested over {} deep; flatten it", kMaxDepth);
    open_.push_back(&(next_slot() = std::move(container)));
    return true;
  }

  size_t depth_;
  Json row_;
  std::vector<Json*> open_;
  std::string key_;
  std::vector<std::string> spelt_numbers_;
};

Json parse_at(size_t depth, std::string_view text) {
  RowBuilder builder(depth);
  Json::sax_parse(text, &builder);
  return builder.take();
}

}  // namespace

Json parse_json_row(std::string_view text, std::vector<std::string>& spelt_numbers) {
  RowBuilder builder(0);
  Json::sax_parse(text, &builder);
  spelt_numbers = builder.take_spelt_numbers();
  return builder.take();
}

Json parse_json_cell(std::string_view text) { return parse_at(1, text); }
Json parse_json_value(std::string_view text) { return parse_at(3, text); }

}  // namespace shardtune::data

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "data/json_row.h"
#include "data/table.h"
#include "data/text_file.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// The length of the array element that `text` starts with: up to a comma or bracket outside any string or nesting.
size_t element_length(std::string_view text) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (depth == 0 && (c == ',' || c == ']')) {
      return i;
    } else {
      in_string = c == '"';
      depth += static_cast<int>(c == '{' || c == '[') - static_cast<int>(c == '}' || c == ']');
    }
  }
  return text.size();
}

class JsonTable final : public Table {
 public:
  explicit JsonTable(fs::path path) : path_(std::move(path)), contents_(read_text_file(path_)) {
    if (trimmed(contents_).starts_with('[')) {
      split_array();
    } else {
      split_lines();
    }
  }

  int64_t size() const override { return std::ssize(rows_); }

  Json row(int64_t index) const override {
    const Row& source = rows_[index];
    if (!source.fault.empty()) throw InputError("{}", source.fault);
    if (!is_utf8(source.text)) throw InputError("{}", kNotUtf8);
    Json row = parse_json_row(source.text);
    if (!row.is_object()) {
      throw InputError(R"(the row is a JSON {}; write each row as an object, such as {{"text": "..."}})",
                       row.type_name());
    }
    return row;
  }

  std::string place(int64_t index) const override { return place_in(path_, rows_[index].line); }

 private:
  struct Row {
    std::string_view text;
    int64_t line;
    std::string_view fault;
  };

  void split_lines() {
    std::string_view rest = contents_;
    for (int64_t line = 1; !rest.empty(); ++line) {
      const std::string_view text = take_line(rest);
      if (trimmed(text) == "{") {
        rows_.push_back(
            {text, line, "an object is spread over several lines; write one row a line, or an array of rows"});
      } else if (!is_blank(text)) {
        rows_.push_back({text, line, {}});
      }
    }
  }

  void split_array() {
    std::string_view rest = contents_;
    int64_t line = 1;
    const auto advance = [&](size_t bytes) {
      bytes = std::min(rest.find_first_not_of(kWhitespace, bytes), rest.size());
      line += count_line_breaks(rest.substr(0, bytes));
      rest.remove_prefix(bytes);
    };
    advance(rest.find('[') + 1);
    while (!rest.empty() && !rest.starts_with(']')) {
      const size_t length = element_length(rest);
      rows_.push_back({rest.substr(0, length), line, {}});
      advance(length);
      if (rest.starts_with(',')) advance(1);
    }
    if (rest.empty()) {
      rows_.push_back({rest, line, "the file ends before its array is closed; it may have been cut short"});
    } else if (!is_blank(rest.substr(1))) {
      rows_.push_back({rest, line, "the file goes on after its array; write one array, or one object a line"});
    }
  }

  fs::path path_;
  std::string contents_;
  std::vector<Row> rows_;
};

}  // namespace

std::unique_ptr<Table> read_json_table(const fs::path& path) { return std::make_unique<JsonTable>(path); }

}  // namespace shardtune::data

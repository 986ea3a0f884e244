#include "data/row_search.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "data/file_reader.h"
#include "data/read/row_number.h"
#include "data/read/table.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kLongestCell = 2000;
constexpr size_t kShownBeforeMatch = 60;
constexpr int64_t kRowsBetweenChecks = 1024;

std::string folded_for_search(std::string_view text) {
  const bool is_ascii = std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; });
  return is_ascii ? absl::AsciiStrToLower(text) : composed(text, /*folded=*/true);
}

std::string text_of_cell(const Json& cell) {
  if (cell.is_null()) return "";
  return cell.is_string() ? cell.get<std::string>() : cell.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// Only values count, or "content" would match every chat.
void append_values(const Json& cell, std::string& text) {
  if (cell.is_structured()) {
    for (const Json& item : cell) append_values(item, text);
  } else if (!cell.is_binary()) {
    text += folded_for_search(text_of_cell(cell)) + '\n';
  }
}

class RowSearch {
 public:
  RowSearch(const RowQuery& query, bool names_files)
      : query_(query),
        words_(absl::StrSplit(folded_for_search(query.words), absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty())),
        names_files_(names_files) {}

  // Reads the rows in `wanted` of the files taken together.
  void read(std::span<const DataFile> files, const DataOptions& options, Split::Rows wanted) {
    int64_t seen = 0;
    for (const DataFile& file : files) {
      if (found_.has_more || seen >= wanted.end) return;
      try {
        read_file(file, options, wanted, seen);
      } catch (const InputError&) {
        if (found_.total < query_.offset + query_.limit) throw;
        found_.has_more = true;
      }
    }
  }

  FoundRows finish() && {
    for (std::vector<std::string>& row : found_.rows) row.resize(found_.columns.size());
    return std::move(found_);
  }

 private:
  void read_file(const DataFile& file, const DataOptions& options, Split::Rows wanted, int64_t& seen) {
    const std::unique_ptr<Table> table = open_table(file, options);
    for (RowNumbering numbering; seen < wanted.end && !found_.has_more; ++seen) {
      std::optional<Row> row = table->next();
      if (!row) break;
      const RowNumber number = numbering.next(row->place);
      if (row->passage) row->cells = {{"text", row->text}};
      if (seen >= wanted.begin && matches(at_place(row->place, [&] { return std::cref(row->parsed()); })))
        take(row->cells, names_files_ ? file.name + ", " + number.text() : number.text());
      if (seen % kRowsBetweenChecks == 0 && query_.is_abandoned && query_.is_abandoned()) found_.has_more = true;
    }
    for (std::string& note : table->notes()) {
      if (std::ranges::count(found_.notes, note) == 0) found_.notes.push_back(std::move(note));
    }
  }

  bool matches(const Json& cells) const {
    if (words_.empty()) return true;
    std::string text;
    append_values(cells, text);
    return std::ranges::all_of(words_, [&](const std::string& word) { return has_text(text, word); });
  }

  void take(const Json& cells, std::string place) {
    const int64_t position = found_.total++ - query_.offset;
    found_.has_more = position + 1 >= query_.limit + query_.count_beyond;
    if (position < 0 || position >= query_.limit) return;
    found_.places.push_back(std::move(place));
    std::vector<std::string>& row = found_.rows.emplace_back();
    for (const auto& [name, cell] : cells.items()) {
      const size_t column = std::ranges::find(found_.columns, name) - found_.columns.begin();
      if (column == found_.columns.size()) found_.columns.push_back(name);
      row.resize(found_.columns.size());
      row[column] = shortened(text_of_cell(cell));
    }
  }

  std::string shortened(const std::string& text) const {
    if (text.size() <= kLongestCell) return text;
    // Folding may move the match by some bytes, which only moves the cut.
    const size_t match = words_.empty() ? 0 : folded_for_search(text).find(words_.front());
    size_t begin = match < text.size() && match > kShownBeforeMatch ? match - kShownBeforeMatch : 0;
    while (begin > 0 && (static_cast<unsigned char>(text[begin]) & 0xC0) == 0x80) --begin;
    const size_t length = utf8_length(std::string_view(text).substr(begin, kLongestCell));
    return (begin > 0 ? "…" : "") + text.substr(begin, length) + (begin + length < text.size() ? "…" : "");
  }

  const RowQuery& query_;
  std::vector<std::string> words_;
  bool names_files_;
  FoundRows found_;
};

}  // namespace

FoundRows search_rows(std::span<const Part> parts, const RowQuery& query) {
  std::vector<std::vector<DataFile>> files;
  for (const Part& part : parts) files.push_back(part.source.files());
  RowSearch search(query, /*names_files=*/files.size() > 1 || files.front().size() > 1);
  for (size_t i = 0; i < parts.size(); ++i)
    search.read(files[i], parts[i].options, rows_wanted(parts[i].source, files[i], parts[i].options));
  return std::move(search).finish();
}

FoundRows first_rows(const Part& part, int64_t limit) {
  const std::vector<DataFile> files = part.source.files();
  const RowQuery query{.limit = limit};
  RowSearch search(query, /*names_files=*/false);
  search.read(std::span(files).first(1), part.options, {0, std::numeric_limits<int64_t>::max()});
  return std::move(search).finish();
}

}  // namespace shardtune::data

#include "data/csv_records.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/quantity.h"
#include "data/text_file.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

bool ends_cell(char c) { return c == ',' || c == '\n' || c == '\r'; }

// Moves `rest` to the end of its first cell. Returns what is wrong with the cell, if anything.
std::string_view skip_cell(std::string_view& rest) {
  if (!rest.starts_with('"')) {
    rest = {std::ranges::find_if(rest, ends_cell), rest.end()};
    return {};
  }
  // A doubled quote inside the cell looks like the end of one quoted text and the start of another.
  while (rest.starts_with('"')) {
    const size_t close = rest.find('"', 1);
    if (close == std::string_view::npos) return "a quote is never closed; close it";
    rest.remove_prefix(close + 1);
  }
  if (rest.empty() || ends_cell(rest.front())) return {};
  return R"(a quote is left unclosed, or text follows a closing quote; write a quote inside a quoted cell as "")";
}

CsvRecord take_record(std::string_view& rest, int64_t line) {
  const std::string_view start = rest;
  CsvRecord record{.line = line, .cells = 1, .fault = std::string(skip_cell(rest))};
  for (; record.fault.empty() && rest.starts_with(','); ++record.cells) {
    rest.remove_prefix(1);
    record.fault = skip_cell(rest);
  }
  take_line(rest);
  record.text = start.substr(0, start.size() - rest.size());
  if (!is_utf8(record.text)) record.fault = kNotUtf8;
  return record;
}

void check_separator(CsvRecord& header) {
  if (header.text.starts_with("sep=")) header.fault = "a sep= line is not supported; remove it, and use commas";
  if (header.cells > 1 || header.text.starts_with("sep=")) return;
  const size_t at = header.text.find_first_of(";\t|");
  if (at == std::string_view::npos) return;
  const char c = header.text[at];
  header.fault = fmt::format("the columns are separated by {}; save the file with commas between them",
                             c == ';' ? "semicolons" : (c == '|' ? "vertical bars" : "tabs"));
}

void check_width(CsvRecord& record, const CsvRecord& header, bool is_first_row) {
  if (!record.fault.empty() || record.cells == header.cells) return;
  std::string_view fix = "give every row a cell for each column";
  if (record.cells > header.cells) fix = "put quotes around a cell that holds a comma";
  record.fault =
      fmt::format("the row has {}, but the header on line {} has {}; {}{}", counted(record.cells, "cell"), header.line,
                  header.cells, fix, is_first_row ? ", and remove any title above the header" : "");
}

}  // namespace

std::vector<CsvRecord> find_csv_records(std::string_view contents) {
  std::vector<CsvRecord> records;
  int64_t line = 1;
  while (!contents.empty() && (records.empty() || records.back().fault.empty())) {
    CsvRecord record = take_record(contents, line);
    line += count_line_breaks(record.text);
    if (record.fault.empty() && is_blank(record.text)) continue;
    if (records.empty()) {
      check_separator(record);
    } else {
      check_width(record, records.front(), records.size() == 1);
    }
    records.push_back(std::move(record));
  }
  return records;
}

}  // namespace shardtune::data

#include "data/read/table.h"

#include "base/libraries.h"
#include "data/read/arrow/arrow_library.h"
#include "data/read/json_row.h"
#include "data/read/text_stream.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

const ArrowReaders& arrow_readers(const DataFile& file) {
  static const auto* const readers = at_place({file.name}, [] {
    if (libraries::is_wheel()) libraries::load_from_package("pyarrow", SHARDTUNE_PARQUET_LIBRARY);
    void* const library = libraries::load_own("libshardtune_arrow.so");
    return static_cast<const ArrowReaders*>(libraries::find(library, "shardtune_arrow_readers"));
  });
  return *readers;
}

std::unique_ptr<Table> open_rows(const DataFile& file, const DataOptions& options) {
  switch (file.type) {
    case FileType::kParquet:
      return arrow_readers(file).parquet(file);
    case FileType::kArrow:
      return arrow_readers(file).arrow(file);
    case FileType::kJson:
      return open_json(file, options);
    case FileType::kWorkbook:
      return open_workbook(file, options);
    default:
      return open_csv(file, options);
  }
}

}  // namespace

std::string Place::text() const {
  if (line == 0) return row == 0 ? std::string(file) : fmt::format("{}, row {}", file, row);
  return row == 0 ? fmt::format("{}, line {}", file, line) : fmt::format("{}, line {} (row {})", file, line, row);
}

const Json& Row::parsed() {
  if (!cells.is_null()) return cells;
  if (!is_utf8(text)) throw InputError("{}", kNotUtf8);
  if (text.starts_with("//") || text.starts_with('#')) throw InputError("JSON has no comments; remove the line");
  Json value = parse_json_row(text, spelt_numbers);
  if (!value.is_object()) {
    throw InputError(R"(the row is a JSON {}; write each row as an object, such as {{"text": "..."}})",
                     value.type_name());
  }
  std::string().swap(text);
  return cells = std::move(value);
}

bool is_one_text(const DataFile& file, const DataOptions& options) {
  // Excel calls its tab-separated files .txt.
  const bool wants_columns = (options.format != Format::kAuto && options.format != Format::kText) ||
                             !options.prompt.empty() || !options.answer.empty() || !options.rejected.empty() ||
                             !options.label.empty() || !options.delimiter.empty() || options.is_labelled() ||
                             options.task == Task::kPreference || options.task == Task::kPrompts ||
                             options.task == Task::kUnpaired;
  return file.type == FileType::kText && !wants_columns;
}

std::unique_ptr<Table> open_table(const DataFile& file, const DataOptions& given) {
  DataOptions options = given;
  if (options.delimiter.empty()) options.delimiter = file.delimiter;
  if (options.encoding.empty()) options.encoding = file.encoding;
  if (options.task == Task::kPrompts && file.type == FileType::kText) options = with_lines(options, file);
  if (options.format == Format::kLines) {
    if (file.type == FileType::kText) return open_lines(file, options);
    throw InputError("{}: data.format=lines is for a .txt file; use data.format=text", file.name);
  }
  if (is_one_text(file, options)) return open_passages(file, options);
  std::unique_ptr<Table> table = open_rows(file, options);
  return options.parent.empty() ? std::move(table) : follow_chains(*table, options);
}

}  // namespace shardtune::data

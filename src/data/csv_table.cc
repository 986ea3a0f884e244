#include <arrow/array/array_binary.h>
#include <arrow/buffer.h>
#include <arrow/csv/options.h>
#include <arrow/csv/reader.h>
#include <arrow/io/memory.h>
#include <arrow/table.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "data/csv_records.h"
#include "data/table.h"
#include "data/text_file.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kBlockBytes = size_t{4} << 20;
constexpr size_t kMaxRecordBytes = size_t{1} << 30;  // Arrow counts a block's bytes in 32 bits.

// Appends the cells of `block`, which holds whole records, row by row. Arrow gets it as one block of its own, since it
// refuses a cell that spans more than two.
void decode_block(std::string block, int64_t columns, std::vector<std::string>& cells) {
  arrow::csv::ReadOptions read;
  read.use_threads = false;
  read.block_size = static_cast<int32_t>(block.size() + 1);
  arrow::csv::ParseOptions parse;
  parse.newlines_in_values = true;
  arrow::csv::ConvertOptions convert;
  convert.strings_can_be_null = false;
  convert.check_utf8 = false;
  for (int64_t column = 0; column < columns; ++column) {
    convert.column_types[read.column_names.emplace_back(std::to_string(column))] = arrow::utf8();
  }

  const auto input = std::make_shared<arrow::io::BufferReader>(arrow::Buffer::FromString(std::move(block)));
  const auto reader = arrow::csv::TableReader::Make(arrow::io::default_io_context(), input, read, parse, convert);
  auto table = reader.ok() ? (*reader)->Read() : reader.status();
  if (table.ok()) table = (*table)->CombineChunks();
  if (!table.ok()) throw RunError("cannot decode the CSV file: {}", table.status().ToString());

  for (int64_t row = 0; row < (*table)->num_rows(); ++row) {
    for (const auto& column : (*table)->columns()) {
      cells.push_back(static_cast<const arrow::StringArray&>(*column->chunk(0)).GetString(row));
    }
  }
}

bool has_spaces_after_commas(std::span<const std::string> cells) {
  return cells.size() > 1 &&
         std::ranges::all_of(cells.subspan(1), [](const auto& cell) { return cell.starts_with(' '); });
}

class CsvTable final : public Table {
 public:
  explicit CsvTable(fs::path path) : path_(std::move(path)) {
    const std::string contents = read_text_file(path_);
    const std::vector<CsvRecord> records = find_csv_records(contents);
    if (records.empty()) return;
    const CsvRecord& header = records.front();
    if (!header.fault.empty()) throw InputError("{}: {}", place_in(path_, header.line), header.fault);
    columns_ = header.cells;
    last_row_fault_ = records.back().fault;
    for (const CsvRecord& record : std::span(records).subspan(1)) lines_.push_back(record.line);
    decode(std::span(records).first(records.size() - (last_row_fault_.empty() ? 0 : 1)));
    check_header(header.line);
  }

  int64_t size() const override { return std::ssize(lines_); }

  Json row(int64_t index) const override {
    if (index + 1 == size() && !last_row_fault_.empty()) throw InputError("{}", last_row_fault_);
    const std::span<const std::string> cells = record(index + 1);
    if (columns_ > 1 && std::ranges::equal(cells, record(0))) throw InputError("the row repeats the header; remove it");
    if (has_spaces_after_commas(record(0)) && has_spaces_after_commas(cells)) {
      throw InputError("here and in the header a space follows each comma, which would be trained; remove the spaces");
    }
    Json row = Json::object();
    for (int64_t column = 0; column < columns_; ++column) row[trimmed(record(0)[column])] = cells[column];
    return row;
  }

  std::string place(int64_t index) const override {
    return fmt::format("{} (row {})", place_in(path_, lines_[index]), index + 1);
  }

 private:
  std::span<const std::string> record(int64_t index) const {
    return std::span(cells_).subspan(index * columns_, columns_);
  }

  void decode(std::span<const CsvRecord> records) {
    std::string block;
    for (const CsvRecord& source : records) {
      if (source.text.size() > kMaxRecordBytes) {
        throw InputError("{}: the row is larger than 1 GiB; split it", place_in(path_, source.line));
      }
      block += source.text;
      if (block.size() >= kBlockBytes || &source == &records.back()) {
        decode_block(std::exchange(block, {}), columns_, cells_);
      }
    }
    expect(cells_.size() == records.size() * columns_, "Arrow finds the same CSV records as we do");
  }

  // Columns without a name may repeat: spreadsheets and data frames leave them behind.
  void check_header(int64_t line) const {
    std::vector<std::string_view> names;
    for (const std::string& name : record(0)) {
      if (!is_blank(name)) names.push_back(trimmed(name));
    }
    std::ranges::sort(names);
    if (const auto twice = std::ranges::adjacent_find(names); twice != names.end()) {
      throw InputError("{}: two columns are named {}; rename one", place_in(path_, line), excerpt(*twice));
    }
  }

  fs::path path_;
  int64_t columns_ = 0;
  std::vector<std::string> cells_;  // The header's, then each row's.
  std::vector<int64_t> lines_;
  std::string last_row_fault_;
};

}  // namespace

std::unique_ptr<Table> read_csv_table(const fs::path& path) { return std::make_unique<CsvTable>(path); }

}  // namespace shardtune::data

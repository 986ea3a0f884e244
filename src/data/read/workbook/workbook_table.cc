// One sheet of a workbook as a table: which sheet, which row is its header, and the rows under it.
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "base/quantity.h"
#include "data/column_roles.h"
#include "data/read/cells.h"
#include "data/read/header_row.h"
#include "data/read/row_limits.h"
#include "data/read/table.h"
#include "data/read/totals.h"
#include "data/read/workbook/sheet_reader.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace workbook {
namespace {

constexpr size_t kMostNamesShown = 20;

using Names = std::vector<std::string>;

std::string_view text_of(const Json& cell) {
  return cell.is_string() ? std::string_view(cell.get_ref<const std::string&>()) : std::string_view();
}

// The first rows of a sheet: a title at its longest, the header and a row, if there are as many.
struct Top {
  Top(SheetReader& reader, std::span<const std::string> wanted) {
    for (size_t bytes = 0; rows.size() < kMostTitleRows + 2 && bytes <= kMostTitleBytes;) {
      std::optional<SheetRow> row = reader.next();
      is_whole_sheet = !row;
      if (!row) break;
      HeaderCandidate candidate{.position = rows.size()};
      for (const auto& [column, cell] : row->cells) {
        candidate.matches += is_wanted_name(text_of(cell), wanted) ? 1 : 0;
        candidate.filled += is_empty_cell(cell) ? 0 : 1;
      }
      if (!rows.empty()) candidates.back().fits_next = candidate.filled <= candidates.back().filled;
      candidates.push_back(candidate);
      bytes += row->bytes;
      rows.push_back(*std::move(row));
    }
  }

  // With no known name in it, the header serves only to tell the user what the columns are.
  size_t header() const {
    if (const std::optional<HeaderCandidate> found = header_among(candidates)) return found->position;
    const auto table = std::ranges::find_if(candidates, [](const HeaderCandidate& row) { return row.filled > 1; });
    return table == candidates.end() ? 0 : table->position;
  }

  // A few lines with neither a column's name nor two cells side by side.
  bool is_only_remarks() const {
    return is_whole_sheet && std::ranges::all_of(candidates, [](const HeaderCandidate& row) {
             return row.matches == 0 && row.filled == 1;
           });
  }

  std::deque<SheetRow> rows;
  std::vector<HeaderCandidate> candidates;
  bool is_whole_sheet = false;
};

std::string names_of(std::span<const Sheet> sheets) {
  Names names;
  for (const Sheet& sheet : sheets.first(std::min(sheets.size(), kMostNamesShown)))
    names.push_back(excerpt(sheet.name) + (sheet.is_hidden ? " (hidden)" : ""));
  return fmt::format("{}{}", fmt::join(names, ", "), sheets.size() > kMostNamesShown ? " and so on" : "");
}

// Excel takes names that differ only in case for the same.
Sheet sheet_named(const Workbook& book, const std::string& name) {
  auto sheet = std::ranges::find(book.sheets(), name, &Sheet::name);
  if (sheet == book.sheets().end())
    sheet = std::ranges::find(book.sheets(), column_key(name), [](const Sheet& one) { return column_key(one.name); });
  if (sheet != book.sheets().end()) return *sheet;
  throw InputError("there is no sheet {}, only {}; name one with data.sheet", excerpt(name), names_of(book.sheets()));
}

Sheet only_sheet_with_rows(const Workbook& book, std::span<const std::string> wanted) {
  std::vector<Sheet> tables;
  std::vector<Sheet> remarks;
  for (const Sheet& sheet : book.sheets()) {
    if (sheet.is_hidden) continue;
    SheetReader reader(book, sheet, {});
    const Top top(reader, wanted);
    if (!top.rows.empty()) (top.is_only_remarks() ? remarks : tables).push_back(sheet);
  }
  const std::vector<Sheet>& choices = tables.empty() ? remarks : tables;
  if (choices.size() == 1) return choices.front();
  if (choices.empty()) {
    throw InputError("no visible sheet has rows, among {}; fill one, or name a hidden one with data.sheet",
                     names_of(book.sheets()));
  }
  throw InputError("the sheets {} have rows; name one with data.sheet", names_of(choices));
}

void unify_line_breaks(std::string& text) {
  if (text.find("\r\n") == std::string::npos) return;
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
}

class WorkbookTable final : public Table {
 public:
  WorkbookTable(const DataFile& file, const DataOptions& options)
      : name_(file.name),
        keeps_line_breaks_(options.keeps_line_breaks),
        book_(file),
        sheet_(options.sheet.empty() ? only_sheet_with_rows(book_, wanted_columns(options))
                                     : sheet_named(book_, options.sheet)),
        reader_(book_, sheet_, merged_cells(book_, sheet_)) {
    const Names wanted = wanted_columns(options);
    Top top(reader_, wanted);
    if (top.rows.empty()) return;
    ahead_ = std::move(top.rows);
    ahead_.erase(ahead_.begin(), ahead_.begin() + static_cast<ptrdiff_t>(top.header()));
    read_header(wanted);
  }

  std::optional<Row> next() override {
    while (std::optional<SheetRow> row = take_row()) {
      const Place place{.file = name_, .row = row->number};
      Json cells = named_cells(*row);
      if (std::ranges::all_of(cells, is_empty_cell)) continue;
      if (repeats_header(cells)) throw InputError("{}: the row repeats the header; remove it", place.text());
      if (totals_.sums_up(cells)) {
        totals_row_ = row->number;
        continue;
      }
      hidden_rows_ += row->is_hidden ? 1 : 0;
      return Row{.place = place, .cells = std::move(cells), .bytes = row->bytes, .shows_numbers = true};
    }
    return std::nullopt;
  }

  int64_t first_row() const override { return first_row_; }
  double share_read() const override { return reader_.share_read(); }

  std::vector<std::string> notes() const override {
    Names notes;
    if (book_.sheets().size() > 1)
      notes.push_back(fmt::format("read the sheet {}, of {}", excerpt(sheet_.name), book_.sheets().size()));
    if (header_row_ > 1) notes.push_back(fmt::format("the header is in row {}", header_row_));
    if (totals_row_ > 0) notes.push_back(fmt::format("skipped the totals in row {}", totals_row_));
    if (hidden_rows_ > 0) notes.push_back(fmt::format("read {} too", counted(hidden_rows_, "hidden row")));
    if (unnamed_column_)
      notes.push_back(fmt::format("left out column {}, which has no name", column_letters(*unnamed_column_)));
    return notes;
  }

 private:
  std::optional<SheetRow> take_row() {
    if (ahead_.empty()) return at_place({name_}, [&] { return reader_.next(); });
    SheetRow row = std::move(ahead_.front());
    ahead_.pop_front();
    return row;
  }

  // Where merged cells make the header several rows high, a column has its lowest name.
  void read_header(std::span<const std::string> wanted) {
    header_row_ = ahead_.front().number;
    std::map<int64_t, std::string> lowest;
    const auto continues_name = [&](const auto& cell) {
      const std::string_view text = text_of(cell.second);
      return lowest.contains(cell.first) && lowest.at(cell.first) == text && is_wanted_name(text, wanted);
    };
    do {
      for (const auto& [column, cell] : ahead_.front().cells) {
        if (!stripped(text_of(cell)).empty()) lowest[column] = text_of(cell);
      }
      first_row_ = ahead_.front().number + 1;
      ahead_.pop_front();
    } while (!ahead_.empty() && ahead_.front().continues_merge &&
             std::ranges::any_of(ahead_.front().cells, continues_name));
    if (lowest.size() > kMaxKeys) throw InputError("there are over {} columns; leave some out", kMaxKeys);
    for (const auto& [column, name] : lowest) {
      add_column_name(name, names_);
      columns_.push_back(column);
    }
  }

  bool repeats_header(const Json& cells) const {
    const auto holds_itself = [&](const std::string& name) { return stripped(text_of(cells.at(name))) == name; };
    return names_.size() > 1 && std::ranges::all_of(names_, holds_itself);
  }

  Json named_cells(SheetRow& row) {
    Json cells = Json::object();
    for (size_t i = 0; i < names_.size(); ++i) {
      auto found = row.cells.extract(columns_[i]);
      Json& cell = cells[names_[i]] = found ? std::move(found.mapped()) : Json("");
      if (cell.is_string() && !keeps_line_breaks_) unify_line_breaks(cell.get_ref<std::string&>());
    }
    for (const auto& [column, cell] : row.cells) {
      if (!unnamed_column_ && !is_empty_cell(cell)) unnamed_column_ = column;
    }
    return cells;
  }

  std::string_view name_;
  bool keeps_line_breaks_;
  Workbook book_;
  Sheet sheet_;
  SheetReader reader_;
  std::deque<SheetRow> ahead_;  // Read in search of the header.
  Names names_;
  std::vector<int64_t> columns_;  // One for each name.
  Totals totals_;
  int64_t header_row_ = 1;
  int64_t totals_row_ = 0;
  int64_t first_row_ = 1;
  int64_t hidden_rows_ = 0;
  std::optional<int64_t> unnamed_column_;  // The first that was seen to hold something.
};

}  // namespace
}  // namespace workbook

std::unique_ptr<Table> open_workbook(const DataFile& file, const DataOptions& options) {
  return at_place({file.name}, [&] { return std::make_unique<workbook::WorkbookTable>(file, options); });
}

}  // namespace shardtune::data

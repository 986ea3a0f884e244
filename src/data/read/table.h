#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "data/options.h"
#include "data/passage.h"
#include "data/read/data_file.h"

// Files as rows. There is one reader for each syntax, and each streams, so that a file may be larger than memory.
namespace shardtune::data {

struct Place {
  std::string text() const;  // As in "train.csv, line 7 (row 5)".

  uint64_t hash() const { return (std::hash<std::string_view>()(file) * 1'000'003 + line) * 1'000'003 + row; }

  std::string_view file;
  int64_t line = 0;  // Both count from 1, and are 0 where they tell nothing.
  int64_t row = 0;
};

// Runs `action`, and puts the place before the message of any InputError.
template <typename Action>
auto at_place(const Place& place, const Action& action) {
  try {
    return action();
  } catch (const InputError& error) {
    throw InputError("{}: {}", place.text(), error.what());
  }
}

struct Row {
  // Turns `text` into `cells` if need be, which is left to the threads that tokenise. Throws an InputError that leaves
  // the place to the caller.
  const Json& parsed();

  Place place;
  std::string text;                        // JSON that is not yet parsed, or a passage with the text around it.
  Json cells;                              // An object from column name to value. A CSV cell is always a string.
  std::vector<std::string> spelt_numbers;  // Columns that are numbers in the file, and their spelling in `cells`.
  std::optional<Place> root;               // Of its chain.
  std::vector<Json> earlier;               // The cells of its ancestors in a chain, from the first on.
  std::optional<Passage> passage;          // Of a file that is one text, which has no cells.
  bool is_standard = false;                // See conventions.h.
  size_t bytes = 0;                        // Roughly.
  char separator = 0;                      // Of a CSV file, whose semicolons suggest decimal commas.
  bool shows_numbers = false;  // Whether numbers are text as a workbook shows them, such as "$1,250.00" or "12%".
};

// A file's rows in order, whatever its syntax, with only a few in memory. The DataFile must outlive it and its rows.
class Table {
 public:
  Table() = default;
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  virtual ~Table() = default;

  // Throws an InputError with the place.
  virtual std::optional<Row> next() = 0;

  virtual double share_read() const = 0;

  // The Place::row of the first row, or of an empty one that was skipped before it.
  virtual int64_t first_row() const { return 1; }

  // What the reader has assumed or left out so far, for the summary.
  virtual std::vector<std::string> notes() const { return {}; }

  // What the numbers from 0 up in a column stand for, if the file says so, as with datasets' ClassLabel.
  virtual std::vector<std::string> class_names(const std::string& /*column*/) const { return {}; }
};

// Whether the file is read as passages of one text.
bool is_one_text(const DataFile& file, const DataOptions& options);

// `options` for a file of questions. A text file has one to a line, unless a key or its first line says that it has
// columns.
DataOptions with_lines(DataOptions options, const DataFile& file);

// Chooses among the rest, none of which keeps its options.
std::unique_ptr<Table> open_table(const DataFile& file, const DataOptions& given);

// One object after another, or an array of them.
std::unique_ptr<Table> open_json(const DataFile& file, const DataOptions& options);
std::unique_ptr<Table> open_csv(const DataFile& file, const DataOptions& options);
std::unique_ptr<Table> open_workbook(const DataFile& file, const DataOptions& options);
std::unique_ptr<Table> open_lines(const DataFile& file, const DataOptions& options);
std::unique_ptr<Table> open_passages(const DataFile& file, const DataOptions& options);

// Reads all of `rows`, and gives them again with their ancestors by data.parent.
std::unique_ptr<Table> follow_chains(Table& rows, const DataOptions& options);

}  // namespace shardtune::data

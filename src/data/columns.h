#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"
#include "data/options.h"

namespace shardtune::data {

// A file's format and the columns that it takes, as the file spells them.
struct Columns {
  Format format = Format::kAuto;
  std::string input;   // The prompt, the text, the messages or the input ids. A preference may have none.
  std::string answer;  // In prompt_answer, and the chosen one in preference.
  std::string rejected;
  std::string label;                 // Only for a head.
  std::vector<std::string> ignored;  // The first row's other columns, unless the format has a use for them.
  bool holds_ids = false;            // And so needs no tokenizer.
  bool input_was_named = false;
  bool answer_was_named = false;
};

// Settles whatever `options` leaves to `auto`, from the file's first row. If a column is missing or there is more than
// one way to read the file, throws an InputError with the file's columns and the overrides to choose from.
Columns choose_columns(const fs::path& file, const Json& first_row, const DataOptions& options);

// `auto` passes over a column such as `input` if the first row leaves it empty. Throws an InputError if `row` fills it,
// as its text would be lost.
void check_passed_over_columns(const Json& row, const Columns& columns);

// The value in the column that is called `name` in any case, or null.
const Json* find_cell(const Json& row, const std::string& name);

// Whether a cell is null or blank.
bool is_empty_cell(const Json& cell);

// The row's columns for a message, each in quotes.
std::string column_list(const Json& row);

std::string format_name(Format format);

}  // namespace shardtune::data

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
  std::string input;                 // The prompt, the text, the messages or the input ids.
  std::string answer;                // Only in prompt_answer.
  std::vector<std::string> ignored;  // In text and prompt_answer, the first row's other columns.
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

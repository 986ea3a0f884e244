#pragma once

#include <string>
#include <vector>

#include "data/read/table.h"
#include "data/schema/columns.h"

// The columns of prompts and of unpaired answers. Both are found as columns.h finds those of other rows, and throw as
// it does.
namespace shardtune::data {

// Those of a question, and that of its expected answer if the row has one.
Columns choose_prompt_columns(const std::string& file, const Json& first_row, const DataOptions& options);

// The column, or member of one, that `auto` takes for the row's expected answer. Empty if it has none.
std::string usual_expected(const Json& row, const Columns& columns);

// Those of a prompt, an answer and its label, or of a preference.
Columns choose_unpaired_columns(const std::string& file, const Json& first_row, const DataOptions& options);

// Whether the file has prompts, but no row with an answer or a text to train on. Reads it up to its first answer.
bool holds_only_prompts(const DataFile& file, const DataOptions& options);

// The cell in the column `name`, or as in reward_model.ground_truth the member of an object in one. Null if the row
// has neither.
Json cell_or_member(const Json& row, const std::string& name);

}  // namespace shardtune::data

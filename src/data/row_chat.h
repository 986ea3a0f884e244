#pragma once

#include <string>

#include "data/columns.h"
#include "data/options.h"
#include "data/table.h"

// A row's columns as the turns of a chat. Errors are InputErrors that leave the place to the caller.
namespace shardtune::data {

// The prompt's columns joined, or in Alpaca's words.
std::string prompt_in(const Json& cells, const Columns& columns, const DataOptions& options);

// The exchanges of the row's ancestors, then its own prompt.
Json turns_before_answer(const Row& row, const Columns& columns, const DataOptions& options);

// Begins the chat with data.system_prompt in place of any system turn, or else with the text of the system column,
// which for a chain is that of its first row.
void add_system_turn(Json& messages, const Row& row, const Columns& columns, const DataOptions& options);

}  // namespace shardtune::data

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "data/sample.h"

// A row's cells as the types that a format needs. All throw an InputError that leaves the place to the caller.
namespace shardtune::data {

const Json& required_cell(const Json& row, const std::string& column);

// A number is its spelling, and null is empty.
std::string text_cell(const Json& row, const std::string& column);

// A list may be written as JSON inside a text, which is all that a CSV cell can hold. An empty cell is an empty list.
Json as_list(const Json& cell, std::string_view column);

// Whole numbers from 0 up, and kUntrained if `are_labels`.
std::vector<TokenId> as_ids(const Json& cell, std::string_view column, bool are_labels);

}  // namespace shardtune::data

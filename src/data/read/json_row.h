#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace shardtune::data {

// Parses a row, or a cell that holds JSON. Where a column or a message's content is a number with a fraction or an
// exponent, it becomes the text that spelt it, so that 1.50 is not trained as 1.5. Throws an InputError that leaves
// the place to the caller. `spelt_numbers` gains the columns that became text so.
Json parse_json_row(std::string_view text, std::vector<std::string>& spelt_numbers);
Json parse_json_cell(std::string_view text);

// Likewise for what lies inside a message, where a number stays a number.
Json parse_json_value(std::string_view text);

}  // namespace shardtune::data

#pragma once

#include <exception>

#include "data/schema/columns.h"

namespace shardtune::data {

// A row fills both `instruction` and `input`, so the set must be read again with `prefers_alpaca`.
class LooksLikeAlpaca : public std::exception {};

// `auto` passes over a column such as `input` if the first row leaves it empty.
// Throws an InputError, which leaves the place to the caller, if `row` fills such a column, as that would be lost.
void check_passed_over_columns(const Json& row, const Columns& columns);

}  // namespace shardtune::data

#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/prompt.h"
#include "data/read/table.h"
#include "data/sources/mix.h"

// What rewards must know of a prompt's row, but only its whole file or set tells. A bad row ends a survey in silence,
// since the reading proper names it.
namespace shardtune::data {

// The columns that any row has, after data.rename. `files` are those of each part.
std::vector<std::string> all_columns(std::span<const Part> parts, std::span<const std::vector<DataFile>> files);

// Only a file with semicolons is taken to have decimal commas, as elsewhere 2,1 may as well be a list.
Decimals decimals_of(const DataFile& file, const Row& first, const std::string& column, const DataOptions& options);

}  // namespace shardtune::data

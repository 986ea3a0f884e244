#pragma once

#include <string>
#include <vector>

#include "data/sources.h"

namespace shardtune::data {

// Those of a data set's `paths` that hold the source's subset and split, going by their names as Hugging Face's
// `datasets` does: the split is a word in the path, and the subset a folder. Throws an InputError, about `origin`, if
// there are none or the subset is left open.
std::vector<std::string> files_of_split(std::vector<std::string> paths, const Source& source,
                                        const std::string& origin);

}  // namespace shardtune::data

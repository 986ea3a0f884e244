#pragma once

#include <cstdint>

#include "base/file.h"

// PyTorch's own files are pickles, which run code as they load. They are recognised only to be refused with a hint.
namespace shardtune::weights {

bool has_pickle_extension(const fs::path& file);
bool starts_like_pickle(uint64_t first_bytes);

// Both throw InputError; the second only if `folder` has such a file.
[[noreturn]] void refuse_pickle(const fs::path& file);
void refuse_pickle_in(const fs::path& folder);

}  // namespace shardtune::weights

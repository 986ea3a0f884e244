#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace shardtune::fuzz {

// Each file of targets/ defines these two. `check` may throw InputError, which is a refusal. Anything else is a
// finding.
std::vector<std::string> seeds();
void check(std::string_view input);

// Whether the input was accepted.
bool accepts(std::string_view input);

// Writes a file into a folder of this process's own.
fs::path file_with(std::string_view name, std::string_view contents);

// Changes whole words and runs of them, which keeps far more inputs well formed than changing bytes does.
std::string mutated(std::string_view input, uint64_t seed);

}  // namespace shardtune::fuzz

#pragma once

#include <span>
#include <string>
#include <string_view>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

// Usual mistakes on the command line. Each function throws an InputError that says what to write, if it finds one.
namespace shardtune::cli {

void check_verb(const CLI::App& app, const std::string& word);

// For flags that the verb lacks: a key with dashes, as in --lr 1e-4, or a misspelt flag. `words` follow the verb.
void check_flags(const CLI::App& verb, std::span<const char* const> words);

// For a flag that is written as a key, as in nproc=2.
void check_no_flag_is_key(const CLI::App& verb, std::span<const std::string> overrides);

}  // namespace shardtune::cli

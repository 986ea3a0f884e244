#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardtune {

// The candidate fewest edits away from `word`, ignoring case; swapping two neighbours is one edit.
// The first wins a tie. Empty if there are no candidates.
std::string nearest_word(std::string_view word, std::span<const std::string> candidates);

// The same, but only one so close that `word` can be a slip for it: an edit for every four letters or so.
std::optional<std::string> near_word(std::string_view word, std::span<const std::string> candidates);

// `word` as one argument of a shell command, quoted only if it needs to be.
std::string shell_quote(std::string_view word);

}  // namespace shardtune

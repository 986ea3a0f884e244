#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

// Labels that call an answer good or bad, as programs write them and as people type them.
namespace shardtune::data {

// What the spellings of a label share: no capitals, no full stop at the end, and 1.0 as 1. Empty for an empty cell.
std::string verdict_word(const Json& cell);

// Whether that word calls an answer good. Nothing if it is neither good nor bad.
std::optional<bool> as_verdict(std::string_view word);

}  // namespace shardtune::data

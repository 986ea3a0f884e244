#pragma once

#include <optional>
#include <string>

#include "base/file.h"
#include "base/json_fwd.h"

// A report's verdict, scores and reading of the curves, without any of its rows.
namespace shardtune::comparison {

// For a terminal.
std::string as_text(const Json& report);

// As in "Better" for "better".
std::string change_in_words(const std::string& name);

// The model card's section for a run's model/ or adapter/, in Markdown, or nothing. It is from a report of these very
// weights: that on held-out rows, or without those the newest on a file. It names no file.
std::string card_section(const fs::path& result);

// A whole card for such a folder as it is. There is one once its run has a report, even one of earlier weights, so that
// it replaces the card that told of those.
std::optional<std::string> card_of_result(const fs::path& result);

}  // namespace shardtune::comparison

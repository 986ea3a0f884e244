#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/log.h"

// Fits text for people into a terminal's lines. A word that is longer than a line, such as a path, stays whole.
namespace shardtune {

inline constexpr size_t kLineWidth = 80;

// Breaks one line at spaces. Each further line begins with `margin`.
std::string wrap_words(std::string_view line, std::string_view margin = "  ");

// The same, but after a semicolon, a colon or a comma if that is enough, so that each fact stays on one line.
std::string wrap_clauses(std::string_view line, std::string_view margin = "  ");

// Joins the parts of a shell command, with a backslash before each break, so that it can still be copied.
std::string wrap_command(std::span<const std::string> parts);

namespace log {

// Like `info`, for a line that may be too long.
template <typename... Args>
void summary(fmt::format_string<Args...> message, Args&&... args) {
  line(wrap_clauses(fmt::format(message, std::forward<Args>(args)...)));
}

}  // namespace log
}  // namespace shardtune

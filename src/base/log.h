#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

// Messages for people, on standard error. Safe to call from any thread.
namespace shardtune::log {

// Silences everything below. All ranks but the first are quiet, so that each message appears once.
void set_quiet(bool quiet);

bool is_terminal();

// Prints one whole line, above the status line if there is one.
void line(std::string_view text);

// Replaces the terminal's last line, cut to its width. An empty text removes it.
void status(std::string_view text);

template <typename... Args>
void info(fmt::format_string<Args...> message, Args&&... args) {
  line(fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void warn(fmt::format_string<Args...> message, Args&&... args) {
  line("warning: " + fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace shardtune::log

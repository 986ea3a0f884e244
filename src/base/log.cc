#include "base/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <mutex>
#include <string>

namespace shardtune::log {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";

struct Console {
  std::mutex mutex;
  bool quiet = false;
  std::string status;
};

Console& console() {
  static Console instance;
  return instance;
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void emit(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

}  // namespace

void set_quiet(bool quiet) {
  const std::scoped_lock lock(console().mutex);
  console().quiet = quiet;
}

bool is_terminal() { return isatty(STDERR_FILENO) != 0; }

void line(std::string_view text) {
  Console& out = console();
  const std::scoped_lock lock(out.mutex);
  if (!out.quiet) emit(fmt::format("{}{}\n{}", out.status.empty() ? "" : kEraseLine, text, out.status));
}

void status(std::string_view text) {
  Console& out = console();
  const std::scoped_lock lock(out.mutex);
  if (out.quiet || !is_terminal()) return;
  // A line that wraps cannot be erased again.
  out.status = fmt::format("{:.{}}", text, terminal_columns() - 1);
  emit(fmt::format("{}{}", kEraseLine, out.status));
}

}  // namespace shardtune::log

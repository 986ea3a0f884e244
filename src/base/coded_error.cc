#include "base/coded_error.h"

#include <algorithm>
#include <cstdio>

#include "base/environment.h"

namespace shardtune {
namespace {

constexpr std::string_view kCodeMark = "error code: ";

}  // namespace

ErrorCode ErrorCode::of(const std::exception& error) {
  const auto* const coded = dynamic_cast<const CodedError*>(&error);
  return coded == nullptr ? ErrorCode() : coded->code();
}

// Only the line just before the last error counts.
ErrorCode ErrorCode::printed_in(std::string_view messages) {
  const size_t end = messages.rfind("\nerror: ");
  if (end == std::string_view::npos) return {};
  std::string_view line = messages.substr(0, end);
  line.remove_prefix(line.rfind('\n') + 1);
  if (!line.starts_with(kCodeMark)) return {};
  line.remove_prefix(kCodeMark.size());
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) return {};
  return {std::string(line.substr(0, space)), std::string(line.substr(space + 1))};
}

void ErrorCode::print_if_asked() const {
  if (name.empty() || !environment_variable(kErrorCodesVariable)) return;
  std::string line = fmt::format("{}{} {}", kCodeMark, name, cause);
  std::ranges::replace(line, '\n', ' ');
  std::fprintf(stderr, "%s\n", line.c_str());
}

}  // namespace shardtune

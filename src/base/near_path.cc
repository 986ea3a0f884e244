#include "base/near_path.h"

#include <algorithm>
#include <vector>

#include "base/spelling.h"

namespace shardtune {

std::optional<fs::path> near_path(const fs::path& missing) {
  fs::path found;
  std::error_code unreadable;
  for (const fs::path& part : missing) {
    if (fs::exists(found / part, unreadable)) {
      found /= part;
      continue;
    }
    std::vector<std::string> names;
    for (fs::directory_iterator entry("." / found, unreadable); !unreadable && entry != fs::end(entry);
         entry.increment(unreadable)) {
      if (entry->path().filename() != part) names.push_back(entry->path().filename());
    }
    std::ranges::sort(names);
    const std::optional<std::string> meant = near_word(part.string(), names);
    if (!meant) return std::nullopt;
    found /= *meant;
  }
  return found == missing ? std::nullopt : std::optional(found);
}

std::string near_path_or(const fs::path& missing, std::string advice) {
  const std::optional<fs::path> meant = near_path(missing);
  return meant ? "did you mean " + shell_quote(meant->string()) + "?" : std::move(advice);
}

}  // namespace shardtune

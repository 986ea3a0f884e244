#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "base/quantity.h"

namespace shardtune {

// Throws RunError unless the disk that holds `folder`, or would once it is made, has room for `what`.
inline void require_disk_space(const fs::path& folder, int64_t bytes, std::string_view what, std::string_view advice) {
  std::error_code unknown;
  fs::path existing = fs::current_path() / folder;
  while (!fs::exists(existing, unknown) && existing.has_relative_path()) existing = existing.parent_path();
  const fs::space_info space = fs::space(existing, unknown);
  // Some network file systems report a capacity of nothing.
  if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(bytes)) return;
  throw RunError("{} needs {} of disk space in {}, which has {} free; make room, or {}", what, format_bytes(bytes),
                 folder.empty() ? "." : folder.string(), format_bytes(static_cast<int64_t>(space.available)), advice);
}

}  // namespace shardtune

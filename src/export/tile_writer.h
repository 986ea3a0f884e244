#pragma once

#include <span>

#include "base/file.h"

namespace shardtune::exporting {

// Sends tiles to the disk as they are made, so that little is left for the closing sync. Whole pages go past the page
// cache where the file system allows it: filling the cache takes an eighth of a merge's processor time, and pushes the
// inputs out of it.
class TileWriter {
 public:
  // `file` must outlive it.
  explicit TileWriter(const File& file);
  TileWriter(const TileWriter&) = delete;
  TileWriter& operator=(const TileWriter&) = delete;
  ~TileWriter();

  // May be called from several threads.
  void write_at(int64_t offset, std::span<const std::byte> bytes) const;

 private:
  const File& file_;
  int direct_;  // Negative where there is no direct access.
};

}  // namespace shardtune::exporting

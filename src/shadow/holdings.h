#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "base/file.h"
#include "shadow/inventory.h"

namespace shardtune::shadow {

// A keeper's state: room for all that a schema describes, of which only the parts that it holds take any space.
// Threads may work on different elements at once.
class Holdings {
 public:
  // In memory, or else in a file without a name in `folder`. Throws RunError.
  Holdings(Schema schema, const fs::path& folder);
  Holdings(const Holdings&) = delete;
  Holdings& operator=(const Holdings&) = delete;
  ~Holdings();

  const Schema& schema() const { return schema_; }
  bool is_on_disk() const { return file_.has_value(); }
  std::vector<Part> parts() const;
  int64_t bytes_in_memory() const;

  // Huge pages are quicker to fill, but around scattered parts they would take far more than those need.
  void expect_all_parts(bool all) const;

  // Frees the memory as it goes, and calls `meanwhile` often. If it throws RunError, nothing is lost.
  void move_to_disk(const fs::path& folder, const std::function<void()>& meanwhile);

  // The memory at a place that the schema gives.
  std::span<std::byte> bytes(Range place) const;

  // Updates the parts of `range` that have the commit's gradient, and drops those that are then of another version.
  // Returns what is missing. `meanwhile` is called after each tile.
  std::vector<Range> bring_to(const Commit& commit, Range range, const std::function<void()>& meanwhile);

  // Before and after a missing range is written. The first throws RunError if the disk is full.
  void reserve(Range range) const;
  void hold(Range range, const Version& version);

  void set_gradient(Range range, const std::optional<Version>& next);
  void drop(Range range);

 private:
  // Cuts the parts at the ends of `range`, and returns those inside it. It needs the mutex held.
  std::vector<Part*> parts_in(Range range);
  void update(const optim::Update& step, Range range, const std::function<void()>& meanwhile) const;

  Schema schema_;
  std::optional<File> file_;
  std::byte* memory_ = nullptr;
  mutable std::mutex mutex_;
  std::map<int64_t, Part> parts_;  // By first element.
};

}  // namespace shardtune::shadow

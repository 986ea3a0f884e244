#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "optim/update.h"
#include "shadow/schema.h"

// What keepers hold, and which state a run goes on from. Nothing here touches a socket.
namespace shardtune::shadow {

// The state after a step. Two generations of ranks may each take that step, to different bits.
struct Version {
  bool operator==(const Version&) const = default;

  int64_t step = 0;
  uint64_t generation = 0;  // Drawn at random.
};

// The record of a step. With it, the state before the step and the step's gradient are as good as the state after.
struct Commit {
  Version version;
  optim::Update update;
  std::string line;  // For metrics.jsonl. Empty for a state that was loaded from files.
};

// Elements of which a keeper has every vector.
struct Part {
  bool reaches(const Version& wanted) const { return version == wanted || next == wanted; }

  Range range;
  Version version;
  std::optional<Version> next;  // What its gradient leads to, once that is whole.
};

struct Inventory {
  std::string keeper;
  int64_t epoch = 0;  // Rises with each generation, so a keeper that has missed one has a lower.
  std::string run;    // The fingerprint.
  int64_t elements = 0;
  std::optional<Commit> commit;  // The last that it has heard of.
  std::vector<Part> parts;
};

struct Source {
  std::string keeper;
  std::vector<Range> ranges;  // As `merged` gives them.
};

// A state of which the keepers have all.
struct Recovery {
  Commit commit;
  std::string run;
  std::vector<Source> sources;
};

// The last step that the newest generation committed, if that is not 0 and some keeper has each element of it.
std::optional<Recovery> choose_recovery(std::span<const Inventory> inventories);

Json describe(const Version& version);
Json describe(const Commit& commit);
Json describe(const std::vector<Range>& ranges);
Json describe(const Inventory& inventory);
Json describe(const Recovery& recovery);
Version version_from(const Json& json);
Commit commit_from(const Json& json);
std::vector<Range> ranges_from(const Json& json);
Inventory inventory_from(const Json& json);
Recovery recovery_from(const Json& json);

}  // namespace shardtune::shadow

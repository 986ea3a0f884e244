#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/file.h"
#include "base/json.h"
#include "run/fingerprint.h"

namespace shardtune::report {

// The text without the user names, passwords and queries of the addresses in it.
std::string without_credentials(std::string_view text);

// What one tracker is told of a run besides its curves, and what the run's folder keeps to find its record again:
// trackers/NAME.json. The tracker itself is asked which steps it has, so that file need not keep up with them.
class Record {
 public:
  // Waits until no other process reports this folder to this tracker. A run that `begins` at step 1 gets a new record,
  // unless the one before it in the folder was the same run. Throws InputError if the file is a later release's.
  Record(const fs::path& output, const std::string& tracker, const run::Fingerprint& fingerprint, bool begins);

  std::string id() const { return stored_.at("id"); }              // Random, in lower-case hex.
  const std::string& folder_name() const { return folder_name_; }  // The name that a record has by default.
  const std::map<std::string, std::string>& settings() const { return settings_; }  // Every key, resolved.
  int64_t steps() const { return steps_; }

  // What the tracker needs to remember. Empty if it was never noted.
  std::string noted(const std::string& name) const { return stored_.value(name, ""); }
  void note(const std::string& name, const std::string& value);

 private:
  fs::path file_;
  File lock_;
  Json stored_;
  std::string folder_name_;
  std::map<std::string, std::string> settings_;
  int64_t steps_;
};

}  // namespace shardtune::report

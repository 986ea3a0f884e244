#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "plan/timing/trials.h"

namespace shardtune::timing {

// Keeps measured speeds for a day, or for some minutes if the machine was busy. An entry that is damaged, or that
// cannot be written, only costs another measurement.
class SpeedCache {
 public:
  using Clock = std::chrono::system_clock;

  // shardtune/speeds in the user's cache.
  static fs::path usual_folder();

  // Of all that speeds depend on: the processor or GPU, its threads and kernels, the disk and the program's `version`.
  static std::string key_of(const Setup& setup, std::string_view version);

  explicit SpeedCache(fs::path folder) : folder_(std::move(folder)) {}

  // One process measures at a time, and those that wait for it then find what it kept.
  Speeds find(const std::string& key, const std::function<Measurement()>& measure,
              Clock::time_point now = Clock::now()) const;

 private:
  fs::path folder_;
};

// From one of the cache's files. Throws InputError.
Speeds read_speeds(const fs::path& file);

}  // namespace shardtune::timing

#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>

#include "base/file.h"

namespace shardtune::studio {

// The keys whose values may name files and folders.
inline constexpr auto kPathKeys = std::to_array<std::string_view>(
    {"model", "data.train", "data.validation", "data.template", "lora.init", "eval.judge_prompt", "checkpoint.resume",
     "parallel.offload_dir", "objective.teacher", "objective.teacher_adapter"});

// A run's paths as they read from the workspace. Its recipe has them from the folder that its command was given in.
struct RunPaths {
  // `resolved` are the settings of the run in `folder`.
  static RunPaths of(const fs::path& folder, const std::map<std::string, std::string>& resolved);

  std::map<std::string, std::string> changed;  // By key.
  std::string obstacle;                        // Why there is no telling where they lead. Otherwise empty.
};

}  // namespace shardtune::studio

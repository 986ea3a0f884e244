#pragma once

#include <chrono>
#include <string>

#include "base/file.h"

namespace shardtune::hub {

// Floating point, so that no timeout is too long to hold.
using Seconds = std::chrono::duration<double>;

// What the HF_* variables say, read as huggingface_hub reads them.
struct Settings {
  static Settings from_environment();

  std::string endpoint;  // Without a closing slash.
  fs::path cache;
  std::string token;            // Empty if there is none.
  std::string token_source;     // The variable or file that held it, for messages.
  std::string offline_because;  // The variable that forbids requests; empty if none does.
  bool use_symlinks = true;
  Seconds metadata_timeout{10};  // Both are the longest silence, not the longest transfer.
  Seconds download_timeout{10};
};

}  // namespace shardtune::hub

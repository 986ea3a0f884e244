#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "base/file.h"

namespace shardtune::report {

// By name, as in train/loss.
using Figures = std::map<std::string, double>;

// What a run's logs say of one step. The lines are kept as text, which takes a fraction of the memory of their JSON.
struct LoggedStep {
  // Every number of the lines, under train/, eval/ and result/.
  Figures figures() const;

  int64_t time_ms = 0;  // Since 1970.
  std::string trained;
  std::string validated;
  std::string result;  // The scores of the result as it was saved, if this step is the result.
};

// Follows the logs of a run, or those of all its local replicas, each of which lacks the steps that it was down for.
// A step that is logged again after a rollback keeps its first lines.
class Curves {
 public:
  using Steps = std::map<int64_t, LoggedStep>;

  // Reads what these run folders have logged since the last call.
  void update(const std::vector<fs::path>& folders);

  // The newest step that was trained. No earlier one will get a training or validation line.
  int64_t last_step() const { return last_step_; }

  // From `first` to last_step().
  std::ranges::subrange<Steps::const_iterator> from(int64_t first) const;

  std::optional<int64_t> result_step() const { return result_step_; }
  bool has_validations() const { return has_validations_; }

 private:
  // A log only grows, until a rollback replaces it.
  struct Tail {
    std::unique_ptr<File> file;
    int64_t offset = 0;
  };

  void read(const fs::path& log, bool is_training);

  std::map<fs::path, Tail> tails_;
  Steps steps_;
  int64_t last_read_ = 0;
  int64_t last_step_ = 0;
  std::optional<int64_t> result_step_;
  bool has_validations_ = false;
};

}  // namespace shardtune::report

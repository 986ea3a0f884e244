#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/worker.h"
#include "ops/kernels.h"

namespace shardtune::model {

// Where layers' inputs wait between the forward and the backward pass.
struct InputOffload {
  enum class To : uint8_t { kNowhere, kHost, kDisk };

  To to = To::kNowhere;
  std::string folder;  // For kDisk. The file has no name, so even a killed run leaves none behind.
};

// Room off the device for `count` matrices of up to [rows, cols] in fp32. They travel beside the model's work, in the
// order asked for, and each transfer starts after all that the model has been asked for so far.
class SavedInputs {
 public:
  SavedInputs(const InputOffload& offload, int64_t count, int64_t rows, int64_t cols, ops::Kernels& kernels,
              ops::Arena& arena);

  // `values` is contiguous and on the device. Until `wait`, the model may only read what is being saved, and may not
  // touch what is being fetched.
  void start_saving(int64_t slot, const ops::Matrix& values) { start(slot, values, /*saves=*/true); }
  void start_fetching(int64_t slot, const ops::Matrix& values) { start(slot, values, /*saves=*/false); }

  // What the model is asked for next comes after every transfer so far. Throws what one of them threw.
  void wait();

  int64_t count() const { return count_; }
  int64_t disk_bytes() const { return disk_bytes_; }
  int64_t moved_bytes() const { return moved_bytes_; }  // So far, in both directions.

 private:
  void start(int64_t slot, const ops::Matrix& values, bool saves);
  void move_with_file(const File& file, int64_t offset, const ops::Matrix& values, bool saves) const;

  int64_t count_;
  int64_t slot_bytes_;
  int64_t disk_bytes_ = 0;
  int64_t moved_bytes_ = 0;
  std::vector<ops::Matrix> on_host_;  // By slot, unless they are in the file.
  std::optional<File> file_;
  ops::Matrix bounce_;  // Pinned, between a GPU and the file.
  ops::Kernels& kernels_;
  std::unique_ptr<ops::Kernels> copier_;
  ops::Mark end_;  // Of the last transfer, in the copier's queue.
  Worker worker_;
};

}  // namespace shardtune::model

#pragma once

#include <functional>
#include <span>
#include <string>

#include "base/progress.h"
#include "export/tensor_plan.h"

namespace shardtune::exporting {

// No adapted tensor may have longer rows, and any tensor with shorter ones comes in tiles of whole rows.
inline constexpr int64_t kLongestRow = int64_t{1} << 20;

// One factor of a tensor is held whole. This is twice what rank 1024 takes on Llama-3.1-405B.
inline constexpr int64_t kLargestHeldFactor = int64_t{1} << 27;

struct Tile {
  size_t tensor = 0;  // Its place in the list.
  int64_t first_byte = 0;
  std::span<const std::byte> bytes;
};
using TileSink = std::function<void(const Tile&)>;

// Makes tensors tile by tile, in memory that does not grow with the model. `threads` compute at a time, each on a tile
// of its own, while two more read and write theirs.
class TileStream {
 public:
  // The progress bar counts to `total_bytes` over all calls of `run`.
  TileStream(int threads, std::string label, int64_t total_bytes);

  // Hands every tile to `write`, in no order and from several threads at once. Throws the first error of any.
  void run(std::span<const TensorPlan> tensors, const TileSink& write);

 private:
  int threads_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  Progress progress_;
};

int64_t bytes_of(std::span<const TensorPlan> tensors);

}  // namespace shardtune::exporting

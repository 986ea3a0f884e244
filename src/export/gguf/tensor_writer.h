#pragma once

#include <ggml.h>

#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "export/gguf/architecture.h"
#include "export/tile_stream.h"
#include "export/tile_writer.h"

namespace shardtune::exporting::gguf {

// Where a tensor lies in the file.
struct Slot {
  ggml_type type;
  int64_t offset;
};

// Rearranges and quantises the tiles of a model's tensors, and writes them into a GGUF file. It holds no more than the
// rows that unfinished tiles cut through or, where matrices are transposed, those matrices.
class TensorWriter {
 public:
  // There is a slot for each of the architecture's tensors. That and the file must outlive the writer.
  TensorWriter(const Architecture& architecture, std::vector<Slot> slots, const File& file);

  // Those of the inputs, in the types that `write` takes.
  std::span<const TensorPlan> plans() const { return plans_; }

  // Takes tiles in any order, and from several threads. Throws InputError for values that their type cannot hold.
  void write(const Tile& tile);

 private:
  struct Unfinished {
    std::vector<std::byte> bytes;
    int64_t filled = 0;
  };

  void collect(const Tile& piece, int64_t unit_bytes);
  void write_share(const Tile& tile, const Share& share) const;
  void store(const TensorPlan& plan, size_t tensor, int64_t first_element, std::span<const std::byte> bytes) const;

  const Architecture& architecture_;
  std::vector<Slot> slots_;
  std::vector<TensorPlan> plans_;
  TileWriter to_disk_;
  std::mutex mutex_;
  std::map<std::pair<size_t, int64_t>, Unfinished> unfinished_;  // By input and first byte.
};

}  // namespace shardtune::exporting::gguf

#pragma once

#include <span>
#include <string>
#include <vector>

#include "export/model_plan.h"
#include "export/tile_stream.h"

namespace shardtune::exporting {

struct ShardOptions {
  int64_t shard_bytes = 5'000'000'000;
  int threads = 1;
};

// One safetensors file of a model.
struct Shard {
  std::string name;
  std::span<const TensorPlan> tensors;
  std::string header;
  int64_t bytes = 0;  // With the header.
};

struct ShardedModel {
  // `plan` must outlive it.
  ShardedModel(const ModelPlan& plan, int64_t shard_bytes);

  std::vector<Shard> shards;
  SmallFiles files;  // The plan's, and the index if there are several shards.
};

// Fills the empty `file`. With `durable`, its bytes are on the disk when this returns.
weights::SafetensorsFile write_shard(const Shard& shard, File file, TileStream& stream, bool durable);

}  // namespace shardtune::exporting

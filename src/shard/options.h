#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/codes.h"
#include "ops/matrix.h"

namespace shardtune::shard {

// What the ranks that share a copy divide among themselves. Each adds to the one before.
enum class Strategy : uint8_t { kNoShard, kOptim, kOptimGrads, kOptimGradsParams };

// Where weights, gradients and optimizer state are kept between uses.
enum class Offload : uint8_t { kNone, kCpu, kDisk };

enum class GatherType : uint8_t { kFp32, kBf16, kFp8 };

// A value that the optimizer keeps for each trained weight.
struct StateVector {
  // Whether a tensor has it, which may be among the `whole_matrices`.
  bool is_kept_for(bool whole_matrix) const { return only_for_matrices.value_or(whole_matrix) == whole_matrix; }

  std::string_view name;
  std::optional<ops::Code> code;          // How it is kept for all but small tensors, if not in fp32.
  std::optional<bool> only_for_matrices;  // If false, it is only for the others. If empty, it is for all.
};

struct StoreOptions {
  bool has_shared_gradients() const { return shares_gradients && offload == Offload::kNone && !exact; }

  ops::DType compute = ops::DType::kF32;
  std::vector<StateVector> optimizer_state;
  bool whole_matrices = false;           // Whether the optimizer needs each hidden matrix whole.
  std::vector<std::string> second_rate;  // Patterns for the names of tensors that are updated at a rate of their own.
  int64_t carried_floats = 0;            // See ShardedStore::carried.
  bool on_gpu = false;

  Strategy strategy = Strategy::kOptimGradsParams;
  int replicas = 1;  // Divides the ranks. Neighbouring ranks share a copy.
  Offload offload = Offload::kNone;
  std::string offload_dir;  // Needed only for trained or quantised weights.

  // Tensors that are never sharded: patterns for their names, or the most elements that they have.
  std::vector<std::string> keep_whole;
  // The most in one collective, over all its ranks. By default 4 Mi on CPUs, and a whole flat buffer on GPUs.
  std::optional<int64_t> bucket_elements;
  bool average_in_collective = false;  // Otherwise the loss is scaled before the backward pass.
  ops::DType reduce_type = ops::DType::kF32;
  std::optional<GatherType> gather_type;  // By default, the type that the model would see anyway.
  bool reshard_after_forward = true;
  bool overlap = true;
  bool experts_on_demand = false;  // On one rank, only those that are chosen are read and decoded. For few tokens.
  bool fuse_grad_accumulation = true;
  bool exact = false;  // Each pass's gradient is summed in fixed point (exact_sums.h). Only on CPUs.

  // Two savings for what is not offloaded. If every step is one pass, what its forward pass saves may lie in the
  // gradients that its backward pass has yet to write (Arena::saved_matrix).
  bool shares_gradients = false;
  // Trained weights that a rank owns whole may be kept in fp32 alone, and rounded for each visit. A round of sampling
  // then holds them rounded in their gradients' memory, and so must not come between a step's passes and its update.
  bool rounds_on_use = false;

  // For rounds of sampling, room for a whole copy of the weights that are sharded or offloaded,
  bool holds_round = false;
  bool keeps_packed = false;  // and, where a round is held, for the frozen ones as matmuls read them.
};

}  // namespace shardtune::shard

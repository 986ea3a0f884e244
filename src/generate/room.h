#pragma once

#include <cstdint>
#include <vector>

#include "model/decoding_state.h"

namespace shardtune::generate {

// What a rank generates at once, which bounds its cache.
struct Room {
  // For any `at_once` of the requests with these `cache_rows`.
  static Room for_any(std::vector<int64_t> rows, int64_t at_once);

  // For any `at_once` of the `generations` completions that each of these prompts gets.
  static Room for_groups(std::vector<int64_t> prompt_lengths, int64_t generations, int64_t max_tokens, int64_t at_once);

  // All of them on the device.
  int64_t bytes(const model::Config& config, ops::DType compute) const;

  // What a GPU's sampling kernel takes beside those.
  int64_t gpu_scratch_bytes(const model::Config& config) const;

  int64_t requests = 0;
  int64_t cache_rows = 0;
  // For a prompt whose later completions still wait for their turn. Without these it goes through the model again.
  int64_t prompt_rows = 0;
};

// The memory that a Room stands for.
struct RoomMemory {
  RoomMemory(const model::Config& config, const Room& room, ops::DType compute, ops::Arena from);

  ops::Arena arena;
  model::DecodingState state;
  model::DecodingState::Place kept_prompt;  // After the requests' slots and rows.
  ops::Matrix logits;                       // [requests, vocabulary]
  ops::Matrix sampled;                      // [requests, ops::kSampledSize]
};

}  // namespace shardtune::generate

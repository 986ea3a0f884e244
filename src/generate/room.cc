#include "generate/room.h"

#include <algorithm>
#include <numeric>

#include "ops/sampling.h"

namespace shardtune::generate {

Room Room::for_any(std::vector<int64_t> rows, int64_t at_once) {
  std::ranges::sort(rows, std::greater());
  const int64_t count = std::min(at_once, std::ssize(rows));
  return {count, std::accumulate(rows.begin(), rows.begin() + count, int64_t{0})};
}

Room Room::for_groups(std::vector<int64_t> prompt_lengths, int64_t generations, int64_t max_tokens, int64_t at_once) {
  std::ranges::sort(prompt_lengths, std::greater());
  Room room;
  for (const int64_t length : prompt_lengths) {
    const int64_t count = std::min(generations, at_once - room.requests);
    room.requests += count;
    room.cache_rows += count * (length + max_tokens);
  }
  if (generations > 1 && room.requests > 0) room.prompt_rows = prompt_lengths.front();
  return room;
}

int64_t Room::bytes(const model::Config& config, ops::DType compute) const {
  if (requests == 0) return 0;
  const RoomMemory counted(config, *this, compute, ops::Arena::imaginary());
  return counted.arena.bytes(ops::Purpose::kWorkspace, ops::Place::kDevice);
}

int64_t Room::gpu_scratch_bytes(const model::Config& config) const {
  const int64_t rows = std::min(requests, std::max<int64_t>(ops::kSampledAtOnce / config.vocabulary, 1));
  return rows * config.vocabulary * ops::kSamplingBytesPerLogit;
}

RoomMemory::RoomMemory(const model::Config& config, const Room& room, ops::DType compute, ops::Arena from)
    : arena(std::move(from)),
      state(config, arena, room.requests + (room.prompt_rows > 0 ? 1 : 0), room.cache_rows + room.prompt_rows, compute),
      kept_prompt{room.requests, room.cache_rows},
      logits(arena.matrix(room.requests, config.vocabulary, ops::DType::kF32)),
      sampled(arena.matrix(room.requests, ops::kSampledSize, ops::DType::kF32)) {}

}  // namespace shardtune::generate

#include "shard/transport.h"

namespace shardtune::shard {
namespace {

int64_t longest_flat(const Flats& flats) {
  int64_t longest = 0;
  for (const std::vector<Flat>& of_unit : flats) {
    for (const Flat& flat : of_unit) longest = std::max(longest, flat.layout.elements);
  }
  return longest;
}

comm::Subgroup ranks_of_this_copy(comm::Group& world, int replicas) {
  const int size = world.size() / replicas;
  return {world, world.rank() / size * size, 1, size};
}

}  // namespace

Transport::Transport(const StoreOptions& options, const Flats& flats, const ops::Kernels& model_kernels,
                     ops::Arena& arena, comm::Group& all_ranks, Traffic& counters)
    : overlap(options.overlap),
      world(all_ranks),
      copy_group(ranks_of_this_copy(world, options.replicas)),
      replica_group(world, copy_group.rank(), copy_group.size(), options.replicas),
      traffic(counters),
      kernels(model_kernels.another()),
      collectives(options, longest_flat(flats), world.size(), *kernels, arena, traffic),
      tile(arena.use_for(ops::Purpose::kTransfers)
               .matrix(1, std::min(longest_flat(flats), kTileElements), ops::DType::kF32, ops::Place::kHost)),
      worker(ops::run_kernels_on_this_thread_only) {}

Worker::Ticket Transport::start(std::function<void()> job) {
  const Worker::Ticket ticket = worker.submit(std::move(job));
  if (overlap) {
    ++traffic.overlapped_transfers;
  } else {
    worker.wait(ticket);
  }
  return ticket;
}

}  // namespace shardtune::shard

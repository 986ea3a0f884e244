#include "shard/transport.h"

#include "shard/exchange_collectives.h"

namespace shardtune::shard {
namespace {

comm::Subgroup ranks_of_this_copy(comm::Group& world, int replicas) {
  const int size = world.size() / replicas;
  return {world, world.rank() / size * size, 1, size};
}

}  // namespace

Lane::Lane(const StoreOptions& options, const Flats& flats, int ranks, Communicators links,
           const ops::Kernels& model_kernels, ops::Arena& arena, Traffic& traffic, Collectives::Use use)
    : communicators(std::move(links)), kernels(model_kernels.another()), copier(model_kernels.another()) {
  if (options.on_gpu) {
    collectives =
        std::make_unique<NcclCollectives>(options, flats, ranks, communicators, *kernels, arena, traffic, use);
  } else {
    collectives =
        std::make_unique<ExchangeCollectives>(options, longest_flat(flats), ranks, *kernels, arena, traffic, use);
  }
}

Transport::Transport(const StoreOptions& options, const Flats& flats, ops::Kernels& model_kernels, ops::Arena& arena,
                     comm::Group& all_ranks, Traffic& counters)
    : overlap(options.overlap),
      world(all_ranks),
      shard_group(ranks_of_this_copy(world, options.replicas)),
      replica_group(world, shard_group.rank(), shard_group.size(), options.replicas),
      traffic(counters),
      model(model_kernels),
      weights(options, flats, world.size(), connect(options, flats, Collectives::kGathers), model, arena, traffic,
              Collectives::kGathers),
      gradients(options, flats, world.size(), connect(options, flats, Collectives::kSums), model, arena, traffic,
                Collectives::kSums),
      tile(arena.use_for(ops::Purpose::kTransfers)
               .matrix(1, std::min(longest_flat(flats), kTileElements), ops::DType::kF32, ops::Place::kHost)),
      worker(ops::run_kernels_on_this_thread_only) {}

// Only those that the buffers will use, since each takes device memory.
Communicators Transport::connect(const StoreOptions& options, const Flats& flats, Collectives::Use use) {
  Communicators made;
  const auto join = [&](const comm::Group& group, int first, int stride) {
    if (options.on_gpu && group.size() > 1) made[&group] = world.device_collectives(first, stride, group.size());
  };
  const auto has = [&](bool sharded) {
    return longest_flat(flats, [&](const FlatLayout& layout) {
             return (layout.owners > 1) == sharded && (layout.trained || use == Collectives::kGathers);
           }) > 0;
  };
  const bool spans_copies =
      use == Collectives::kSums && (has(/*sharded=*/false) || longest_flat(flats, &FlatLayout::whole_matrices) > 0);
  if (has(/*sharded=*/true) || (spans_copies && &all_copies() == &shard_group))
    join(shard_group, world.rank() - shard_group.rank(), 1);
  if (use == Collectives::kSums && has(/*sharded=*/true)) join(replica_group, shard_group.rank(), shard_group.size());
  if (spans_copies && &all_copies() == &world) join(world, 0, 1);
  return made;
}

Transfer Transport::start(Lane& lane, std::function<void()> job) {
  const auto end = std::make_shared<ops::Mark>();
  const auto in_order = [&lane, ready = model.mark(), run = std::move(job), end] {
    lane.kernels->follow(ready);
    lane.copier->follow(ready);
    run();
    *end = lane.kernels->mark();
  };
  const Transfer transfer{worker.submit(in_order), end};
  if (overlap) {
    ++traffic.overlapped_transfers;
  } else {
    wait(transfer);
  }
  return transfer;
}

void Transport::wait(const Transfer& transfer) {
  worker.wait(transfer.ticket);
  if (transfer.end) model.follow(*transfer.end);
}

void Transport::wait_for_all() {
  worker.wait_for_all();
  model.follow(weights.kernels->mark());
  model.follow(gradients.kernels->mark());
}

}  // namespace shardtune::shard

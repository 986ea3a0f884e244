#include "quorum/reduction.h"

#include <algorithm>
#include <numeric>

#include "quorum/submit.h"
#include "quorum/tile.h"
#include "quorum/transfers.h"

namespace shardtune::quorum {
namespace {

// Some of a link's endpoints, in order, with its own among them.
class Party final : public comm::Group {
 public:
  Party(Link& link, std::vector<Endpoint> endpoints)
      : link_(link), endpoints_(std::move(endpoints)), rank_(index_of(link.own())) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(endpoints_.size()); }

  comm::Event exchange(const std::function<comm::Exchange(int peer)>& with) override {
    return link_.exchange([&](Endpoint peer) {
      const int index = index_of(peer);
      return index < size() && endpoints_[index] == peer ? with(index) : comm::Exchange();
    });
  }

 private:
  int index_of(Endpoint endpoint) const {
    return static_cast<int>(std::ranges::lower_bound(endpoints_, endpoint) - endpoints_.begin());
  }

  Link& link_;
  std::vector<Endpoint> endpoints_;
  int rank_;
};

const shard::Storage& summed_of(const shard::OwnedShard& owned) {
  return owned.sums.size() > 0 ? owned.sums : owned.grads;
}

// The most that goes to one peer at once. It fits an outbox, unless the link has so many that a socket is quicker.
int64_t part_words(const Link& link) {
  constexpr int kMostParts = 32;
  const int parts = std::max(link.members(), std::min(link.endpoints(), kMostParts));
  return std::max<int64_t>(kTileElements / parts / ops::kBlockElements, 1) * ops::kBlockElements;
}

}  // namespace

Reduction::Buffers::Buffers(int most_replicas, ops::DType wire_type, ops::Kernels& kernels, shard::Traffic& traffic)
    : replicas(most_replicas),
      arena(kernels),
      collectives({.bucket_elements = kTileElements, .reduce_type = wire_type}, kTileElements, replicas, kernels, arena,
                  traffic),
      staging(arena.matrix(1, kTileElements, ops::DType::kF32)) {}

void Reduction::Relay::set(shard::GradientListener replacement) {
  const std::scoped_lock lock(mutex);
  listener = std::move(replacement);
}

Reduction::Reduction(shard::ShardedStore& store, const ShardMap& map, ops::Kernels& kernels, ops::DType wire_type,
                     Worker& worker, std::stop_token leaving, std::function<void(const Round&)> on_tile)
    : shards_(store.owned_shards()),
      unit_of_(shards_.size()),
      kernels_(kernels),
      wire_type_(wire_type),
      worker_(worker),
      leaving_(std::move(leaving)),
      on_tile_(std::move(on_tile)),
      order_(map.units()) {
  for (const ShardMap::Slot& slot : map.slots) unit_of_[slot.shard] = slot.unit;
  std::iota(order_.begin(), order_.end(), 0);
  store.on_gradient_complete([relay = relay_](size_t shard, const ops::Mark& computed) {
    const std::scoped_lock lock(relay->mutex);
    if (relay->listener) relay->listener(shard, computed);
  });
}

void Reduction::accompany(const std::function<void()>& compute, const Occasion& occasion) {
  order_.clear();
  size_t complete = 0;
  relay_->set([&](size_t shard, const ops::Mark& computed) {
    ++complete;
    // A unit's shards are completed in order.
    const int64_t unit = unit_of_[shard];
    if (shard + 1 < shards_.size() && unit_of_[shard + 1] == unit) return;
    order_.push_back(unit);
    if (occasion) start(unit, computed, occasion, 1);
  });
  try {
    compute();
  } catch (...) {
    relay_->set({});
    throw;
  }
  relay_->set({});
  expect(complete == shards_.size(), "a step to complete every gradient");
}

void Reduction::finish(const Round& round, const ops::Mark& computed, float scale) {
  // One quorum gives all units the same answer, so the sum is either whole or not begun.
  await_started();
  if (!has_begun_) {
    for (const int64_t unit : order_) start(unit, computed, [&round] { return &round; }, scale);
    await_started();
  }
  has_begun_ = false;
}

bool Reduction::abandon() {
  if (!started_.empty()) started_.back().wait();
  // An error of this replica's own must end it, or it would break every attempt of the others too.
  for (std::future<void>& job : std::exchange(started_, {})) {
    try {
      job.get();
    } catch (const AttemptFailed&) {
      continue;
    }
  }
  return std::exchange(has_begun_, false);
}

void Reduction::start(int64_t unit, const ops::Mark& computed, const Occasion& occasion, float scale) {
  started_.push_back(submit(worker_, [this, unit, computed, occasion, scale] {
    const Round* const round = occasion();
    if (round == nullptr) return;
    try {
      kernels_.follow(computed);
      sum(unit, *round, scale);
      kernels_.finish();
    } catch (const std::exception& error) {
      // The next unit's tiles would be taken for the rest of this one.
      round->link->break_off(error.what());
      throw;
    }
  }));
}

void Reduction::await_started() {
  const profile::Span span("sum over replicas", profile::Kind::kHandover);
  if (!started_.empty()) started_.back().wait();
  for (std::future<void>& job : std::exchange(started_, {})) job.get();
}

void Reduction::sum(int64_t unit, const Round& round, float scale) {
  Link& link = *round.link;
  const std::stop_callback leave(leaving_, [&] { link.break_off("this replica has left"); });
  link.check();
  has_begun_ = true;
  if (link.members() == 1) return on_tile_(round);
  if (!buffers_ || buffers_->replicas < link.members())
    buffers_.emplace(link.members(), wire_type_, kernels_, traffic_);
  Buffers& buffers = *buffers_;
  const shard::OwnedShard& any = shards_.front();
  const int64_t words_per_element = summed_of(any).size() / any.layout.shard_elements;
  const int64_t blocks = std::min(part_words(link) * link.members(), kTileElements) / ops::kBlockElements;
  const int64_t longest = blocks / words_per_element * ops::kBlockElements;
  for (const SumRoute& route : route_sum(link.maps(), link.own().place, link.own().rank, unit, longest)) {
    sum_tile(route, link, buffers, scale);
    on_tile_(round);
  }
}

void Reduction::sum_tile(const SumRoute& route, Link& link, Buffers& buffers, float scale) {
  const shard::OwnedShard& owned = shards_[route.tile.shard];
  const shard::Storage storage = part_for(summed_of(owned), owned, route.tile.range);
  const ops::Matrix values =
      storage.on_device() ? storage.memory() : shard::as_vector(buffers.staging, storage.type(), storage.size());
  const auto pass_on = [&](int from, int to) {
    Party pair(link, {{link.own().place, from}, {link.own().place, to}});
    const bool sends = pair.rank() == 0;
    shard::for_each_range(values.cols, part_words(link), [&](shard::Range part) {
      buffers.collectives.send_and_receive(pair, 1, sends ? part.of(values) : ops::Matrix(), 0,
                                           sends ? ops::Matrix() : part.of(values));
    });
  };
  if (route.from) {
    pass_on(*route.from, link.own().rank);
  } else {
    std::vector<Endpoint> endpoints;
    endpoints.reserve(route.party.size());
    for (const int rank : route.party) endpoints.push_back({static_cast<int>(endpoints.size()), rank});
    Party party(link, std::move(endpoints));
    if (!storage.on_device()) storage.read(kernels_, 0, values);
    buffers.collectives.all_reduce(party, values, scale);
  }
  if (route.to) pass_on(link.own().rank, *route.to);
  if (!storage.on_device()) storage.write(kernels_, 0, values);
}

}  // namespace shardtune::quorum

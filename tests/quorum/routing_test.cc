// Ranks of seeded layouts follow their routes, with a number in the place of each block. Every transfer blocks.
#include "quorum/routing.h"

#include <algorithm>
#include <deque>
#include <random>
#include <ranges>

#include "base/quantity.h"
#include "support/support.h"

namespace shardtune::quorum {
namespace {

constexpr int64_t kBlock = ops::kBlockElements;

using Units = std::vector<unit::Unit>;
using Shards = std::vector<std::vector<int64_t>>;

// A replica whose every block holds `factor` times a number of its own.
struct Holder {
  Holder(const Units& units, const shard::StoreOptions& options, int ranks, int64_t factor) : kept(ranks) {
    map.ranks = ranks;
    for (int64_t number = 0; const unit::Unit& unit : units) {
      const std::vector<shard::FlatLayout> all = shard::lay_out(unit, options, ranks / options.replicas);
      std::vector<const shard::FlatLayout*> trained;
      for (const shard::FlatLayout& layout : all) {
        if (layout.trained) trained.push_back(&layout);
      }
      if (!trained.empty()) map.add_unit(trained);
      for (const shard::FlatLayout* layout : trained) fill(*layout, number, factor);
      number += 1'000'000;
    }
  }

  void fill(const shard::FlatLayout& layout, int64_t of_unit, int64_t factor) {
    for (int rank = 0; rank < map.ranks; ++rank) {
      std::vector<int64_t>& blocks = kept[rank].emplace_back(layout.shard_elements / kBlock);
      for (const shard::Piece& piece : layout.pieces_in(layout.owned_by(rank % layout.owners))) {
        const int64_t first = of_unit + int64_t{1000} * piece.parameter + piece.first / kBlock + 1;
        for (int64_t i = 0; i < ceil_div(piece.count, kBlock); ++i)
          blocks[piece.offset / kBlock + i] = factor * (first + i);
      }
    }
  }

  std::span<int64_t> blocks_of(int rank, const ShardRange& tile) {
    std::vector<int64_t>& blocks = kept.at(rank).at(tile.shard);
    EXPECT_EQ(tile.range.first % kBlock + tile.range.count % kBlock, 0);
    EXPECT_LE(tile.range.first + tile.range.count, std::ssize(blocks) * kBlock);
    return std::span(blocks).subspan(tile.range.first / kBlock, tile.range.count / kBlock);
  }

  ShardMap map;
  std::vector<Shards> kept;  // By rank.
};

struct Choice {
  shard::StoreOptions options;
  int ranks = 1;
};

class Draws {
 public:
  explicit Draws(int seed) : random_(seed) {}

  int below(int limit) { return static_cast<int>(random_() % limit); }

  Units units() {
    Units all(1 + below(3));
    for (unit::Unit& unit : all) {
      for (int i = below(7); i >= 0; --i) {
        const int64_t rows = below(3) == 0 ? 1 : 1 + below(60);
        unit.parameters.push_back({.name = below(3) == 0 ? "norm" : "linear",
                                   .shape = {rows, 1 + below(200)},
                                   .rows = rows,
                                   .trained = below(5) > 0,
                                   .is_hidden_matrix = below(2) == 0});
      }
    }
    return all;
  }

  Choice choice(bool whole_matrices) {
    const std::array<std::vector<std::string>, 4> kept_whole = {{{}, {}, {"norm"}, {"2000"}}};
    Choice drawn;
    drawn.options.whole_matrices = whole_matrices;
    drawn.options.strategy = static_cast<shard::Strategy>(below(4));
    drawn.options.replicas = 1 + below(3);
    drawn.options.keep_whole = kept_whole[below(4)];
    drawn.ranks = drawn.options.replicas * (1 + below(4));
    return drawn;
  }

 private:
  std::mt19937 random_;
};

class Summing {
 public:
  Summing(std::vector<Holder>& replicas, int64_t longest) : replicas_(replicas) {
    std::vector<const ShardMap*> maps;
    maps.reserve(replicas.size());
    for (const Holder& replica : replicas) maps.push_back(&replica.map);
    for (int place = 0; place < std::ssize(maps); ++place) {
      for (int rank = 0; rank < maps[place]->ranks; ++rank) {
        for (int64_t unit = 0; unit < maps[place]->units(); ++unit)
          std::ranges::copy(route_sum(maps, place, rank, unit, longest), std::back_inserter(routes[{place, rank}]));
      }
    }
  }

  // Until no rank can go on. Returns the rounds, in each of which a rank takes part in at most one transfer.
  int run() {
    for (int rounds = 0;; ++rounds) {
      busy_.clear();
      for (auto& [who, left] : routes) {
        if (is_free(who) && !left.front().party.empty()) all_reduce(left.front().party);
        if (is_free(who) && left.front().party.empty() && !left.front().from) pass_on(who);
      }
      if (busy_.empty()) return rounds;
    }
  }

  std::map<std::pair<int, int>, std::deque<SumRoute>> routes;  // What is left for each place and rank.

 private:
  using Who = std::pair<int, int>;

  bool is_free(const Who& who) { return !routes[who].empty() && !busy_.contains(who); }
  std::span<int64_t> tile_of(const Who& who) {
    return replicas_[who.first].blocks_of(who.second, routes[who].front().tile);
  }

  // It has the sum.
  void finish(const Who& who) {
    busy_.insert(who);
    SumRoute& route = routes[who].front();
    route.party.clear();
    route.from.reset();
    if (!route.to) routes[who].pop_front();
  }

  void all_reduce(const std::vector<int>& party) {
    std::vector<Who> all;
    for (const int rank : party) {
      const Who& who = all.emplace_back(all.size(), rank);
      if (!is_free(who) || routes[who].front().party != party) return;
    }
    std::vector<int64_t> sum(tile_of(all.front()).size());
    for (const Who& who : all) {
      ASSERT_EQ(tile_of(who).size(), sum.size());
      std::ranges::transform(sum, tile_of(who), sum.begin(), std::plus());
    }
    for (const Who& who : all) std::ranges::copy(sum, tile_of(who).begin());
    for (const Who& who : all) finish(who);
  }

  void pass_on(const Who& who) {
    const Who next{who.first, routes[who].front().to.value_or(who.second)};
    if (!is_free(next) || routes[next].front().from != who.second) return;
    ASSERT_EQ(tile_of(who).size(), tile_of(next).size());
    std::ranges::copy(tile_of(who), tile_of(next).begin());
    routes[who].front().to.reset();
    finish(who);
    finish(next);
  }

  std::vector<Holder>& replicas_;
  std::set<Who> busy_;
};

TEST(Routing, EveryCopyInEveryLayoutEndsWithTheSum) {
  int passed_on = 0;
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Units units = draws.units();
    std::vector<Choice> choices;
    std::vector<Holder> replicas;
    for (int i = 0, count = 2 + draws.below(3); i < count; ++i) {
      const Choice& choice = choices.emplace_back(draws.choice(seed % 2 == 0));
      replicas.emplace_back(units, choice.options, choice.ranks, int64_t{1} << i);
      EXPECT_EQ(replicas.back().map.digest_of_parameters(), replicas.front().map.digest_of_parameters());
    }
    const int64_t longest = kBlock * (1 + draws.below(20));
    Summing summing(replicas, longest);
    for (const SumRoute& route : summing.routes | std::views::values | std::views::join) {
      EXPECT_LE(route.tile.range.count, longest);
      passed_on += route.from && route.to ? 1 : 0;
    }
    summing.run();
    for (const auto& [who, left] : summing.routes) ASSERT_TRUE(left.empty()) << "the ranks wait for each other";
    const int64_t all_factors = (int64_t{1} << replicas.size()) - 1;
    for (size_t i = 0; i < replicas.size(); ++i)
      ASSERT_EQ(replicas[i].kept, Holder(units, choices[i].options, choices[i].ranks, all_factors).kept);
  }
  EXPECT_GT(passed_on, 0) << "the seeds give no chain of copies";
}

TEST(Routing, AHealGivesEveryRankEachOfItsBlocksOnce) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Units units = draws.units();
    const Choice theirs = draws.choice(seed % 2 == 0);
    const Choice own = draws.choice(seed % 2 == 0);
    Holder source(units, theirs.options, theirs.ranks, 1);
    Holder healer(units, own.options, own.ranks, 0);
    const int64_t longest = kBlock * (1 + draws.below(20));
    for (int64_t unit = 0; unit < source.map.units(); ++unit) {
      for (const HealRoute& route : route_heal(source.map, healer.map, unit, longest)) {
        ASSERT_EQ(route.read.range.count, route.written.range.count);
        const std::span<int64_t> written = healer.blocks_of(route.to, route.written);
        std::ranges::transform(written, source.blocks_of(route.from, route.read), written.begin(), std::plus());
      }
    }
    ASSERT_EQ(healer.kept, Holder(units, own.options, own.ranks, 1).kept);
  }
}

TEST(Routing, BetweenLikeReplicasARankSendsEachShardWholeToTheSameRank) {
  constexpr int64_t kAnyLength = 1000 * kBlock;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Choice choice = draws.choice(seed % 2 == 0);
    std::vector replicas(3, Holder(draws.units(), choice.options, choice.ranks, 1));
    const Summing summing(replicas, kAnyLength);
    for (const auto& [who, routes] : summing.routes) {
      EXPECT_LE(routes.size(), replicas.front().kept.front().size());
      for (const SumRoute& route : routes) {
        EXPECT_EQ(route.party, std::vector(3, who.second));
        EXPECT_FALSE(route.to);
      }
    }
    const ShardMap& map = replicas.front().map;
    for (int64_t unit = 0; unit < map.units(); ++unit) {
      for (const HealRoute& route : route_heal(map, map, unit, kAnyLength)) EXPECT_EQ(route.from, route.to);
    }
  }
}

TEST(Routing, TheRanksOfUnlikeReplicasWorkSideBySide) {
  constexpr int64_t kBlocks = 560;
  const Units units = {{.parameters = {{.shape = {kBlocks, kBlock}, .rows = kBlocks, .trained = true}}}};
  std::vector replicas = {Holder(units, {}, 8, 1), Holder(units, {}, 7, 1)};
  EXPECT_LE(Summing(replicas, kBlock).run(), 2 * kBlocks / 7);
}

}  // namespace
}  // namespace shardtune::quorum

#include "step/partition.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <optional>
#include <queue>
#include <ranges>
#include <utility>

#include "base/quantity.h"

namespace shardtune::step {
namespace {

// Reading the weights for one more micro-batch costs about as much as this many rows.
constexpr int64_t kMicroBatchOverhead = 32;

// Samples that go into one micro-batch together. Here and below, a sample is taken to share rows only with the one
// before it, so `rows` may be too many and is never too few.
struct Bundle {
  std::span<const int64_t> samples;
  int64_t rows = 0;
};

// The samples in depth-first order, to be cut into bundles.
class Lineup {
 public:
  explicit Lineup(const Forest& forest) : order_(forest.samples_in_order()) {
    for (size_t i = 0; i < order_.size(); ++i) {
      alone_.push_back(forest.rows(order_[i]));
      added_.push_back(i == 0 ? alone_[i] : forest.rows_after(order_[i], order_[i - 1]));
    }
  }

  // No partition has fewer rows, if a sample counts as `tokens` at most.
  int64_t least_rows(int64_t tokens) const {
    int64_t rows = 0;
    for (const int64_t added : added_) rows += std::min(added, tokens);
    return rows;
  }

  std::vector<Bundle> singly() const {
    std::vector<Bundle> bundles;
    bundles.reserve(order_.size());
    for (size_t i = 0; i < order_.size(); ++i) bundles.push_back(bundle(i, i + 1));
    return bundles;
  }

  // Cut between trees, and within a tree of more than `tokens` where the fewest rows are computed again.
  std::vector<Bundle> by_trees(int64_t tokens) const {
    const auto repeated = [&](size_t i) { return i == order_.size() ? 0 : alone_[i] - added_[i]; };
    std::vector<Bundle> bundles;
    for (size_t first = 0; first < order_.size();) {
      const size_t furthest = end_within(first, tokens);
      size_t end = first + 1;
      for (size_t i = end + 1; i <= furthest && repeated(end) > 0; ++i) {
        if (repeated(i) <= repeated(end)) end = i;
      }
      bundles.push_back(bundle(std::exchange(first, end), end));
    }
    return bundles;
  }

  // As few for each rank as `tokens` allow, and the largest as small as it can be.
  std::vector<Bundle> evenly(int ranks, int64_t tokens) const {
    const int64_t count = ceil_div(std::ssize(filled_to(tokens)), ranks) * ranks;
    const auto is_too_small = [&](int64_t rows) { return std::ssize(filled_to(rows)) > count; };
    return filled_to(*std::ranges::partition_point(std::views::iota(int64_t{0}, tokens + 1), is_too_small));
  }

 private:
  Bundle bundle(size_t first, size_t end) const {
    const std::span later = std::span(added_).subspan(first + 1, end - first - 1);
    return {std::span(order_).subspan(first, end - first), std::accumulate(later.begin(), later.end(), alone_[first])};
  }

  size_t end_within(size_t first, int64_t tokens) const {
    size_t end = first + 1;
    for (int64_t rows = alone_[first]; end < order_.size() && rows + added_[end] <= tokens; ++end) rows += added_[end];
    return end;
  }

  std::vector<Bundle> filled_to(int64_t tokens) const {
    std::vector<Bundle> bundles;
    for (size_t first = 0; first < order_.size(); first += bundles.back().samples.size())
      bundles.push_back(bundle(first, end_within(first, tokens)));
    return bundles;
  }

  std::vector<int64_t> order_;
  std::vector<int64_t> alone_;  // Each one's rows,
  std::vector<int64_t> added_;  // and those of them that the one before lacks.
};

// Micro-batches from the lightest up. The ranks take one each in a round, and wait for the last.
struct Deal {
  std::vector<MicroBatch> micro_batches;
  int64_t cost = 0;  // In rows.
};

// Gives each bundle in turn to the lightest micro-batch.
std::optional<Deal> fill_micro_batches(const Forest& forest, std::span<const Bundle> longest_first, int64_t rounds,
                                       int ranks, int64_t tokens) {
  using Load = std::pair<int64_t, int64_t>;  // Rows, micro-batch.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  std::vector<MicroBatch> micro_batches(rounds * ranks);
  for (int64_t index = 0; index < std::ssize(micro_batches); ++index) lightest.emplace(0, index);
  for (const Bundle& bundle : longest_first) {
    const auto [load, index] = lightest.top();
    MicroBatch& micro_batch = micro_batches[index];
    const int64_t first = bundle.samples.front();
    const int64_t common = load > 0 ? forest.rows(first) - forest.rows_after(first, micro_batch.back()) : 0;
    const int64_t rows = load + bundle.rows - common;
    if (load > 0 && rows > tokens) return std::nullopt;
    micro_batch.insert(micro_batch.end(), bundle.samples.begin(), bundle.samples.end());
    lightest.pop();
    lightest.emplace(rows, index);
  }
  Deal deal;
  for (; !lightest.empty(); lightest.pop()) {
    const auto [load, index] = lightest.top();
    deal.micro_batches.push_back(std::move(micro_batches[index]));
    if (std::ssize(deal.micro_batches) % ranks == 0) deal.cost += load + kMicroBatchOverhead;
  }
  return deal;
}

Deal deal_out(const Forest& forest, std::vector<Bundle> bundles, int64_t least_rounds, int ranks, int64_t tokens) {
  std::ranges::stable_sort(bundles, std::greater(), &Bundle::rows);
  // Ends at the latest with a micro-batch for each bundle.
  for (int64_t rounds = least_rounds;; rounds += 1 + rounds / 32) {
    if (std::optional<Deal> deal = fill_micro_batches(forest, bundles, rounds, ranks, tokens)) return std::move(*deal);
  }
}

// 1, 2, 4, 6, 8, 12, 16, 24, 32, 48...
int next_even_count(int count) {
  const auto power = static_cast<int>(std::bit_floor<unsigned>(count));
  return count + (count < 4 ? power : power / 2);
}

}  // namespace

std::vector<MicroBatch> cut_exactly(const Forest& forest, int64_t tokens) {
  const Lineup lineup(forest);
  const int64_t rows = lineup.least_rows(tokens);
  // Even a small step has work for two ranks.
  const int64_t least = std::max<int64_t>(ceil_div(rows, tokens), 2 * rows > tokens ? 2 : 1);
  std::optional<Deal> best;
  // Ends at the latest with a micro-batch for each sample.
  for (int count = 1; !best; count = next_even_count(count)) {
    if (count < least) continue;
    std::vector<std::vector<Bundle>> ways = {lineup.singly()};
    if (forest.shares()) ways.insert(ways.end(), {lineup.by_trees(tokens), lineup.evenly(count, tokens)});
    for (std::vector<Bundle>& bundles : ways) {
      std::ranges::stable_sort(bundles, std::greater(), &Bundle::rows);
      std::optional<Deal> deal = fill_micro_batches(forest, bundles, /*rounds=*/1, count, tokens);
      if (deal && (!best || deal->cost < best->cost)) best = std::move(deal);
    }
  }
  std::erase(best->micro_batches, MicroBatch());
  if (best->micro_batches.empty()) return {MicroBatch()};
  return std::move(best->micro_batches);
}

std::vector<std::vector<Pass>> deal_singly(std::vector<MicroBatch> lightest_first, int ranks) {
  const int64_t turns = round_up(std::max<int64_t>(std::ssize(lightest_first), 1), ranks);
  lightest_first.insert(lightest_first.begin(), turns - lightest_first.size(), MicroBatch());
  std::vector<std::vector<Pass>> by_rank(ranks);
  for (int64_t i = 0; i < turns; ++i) by_rank[i % ranks].emplace_back().push_back(std::move(lightest_first[i]));
  return by_rank;
}

// Single samples balance best, and suit one prefix that all have. Whole trees suit many small ones, such as groups of
// completions, and even cuts suit a few large ones.
std::vector<std::vector<Pass>> partition(const Forest& forest, int ranks, const Batching& batching) {
  const int64_t tokens = batching.micro_batch_tokens;
  if (batching.exact) return deal_singly(cut_exactly(forest, tokens), ranks);
  const Lineup lineup(forest);
  const int64_t least_rounds = std::max<int64_t>(ceil_div(lineup.least_rows(tokens), ranks * tokens), 1);
  Deal best = deal_out(forest, lineup.singly(), least_rounds, ranks, tokens);
  if (forest.shares() && best.micro_batches.size() > 1) {
    for (const std::vector<Bundle>& bundles : {lineup.by_trees(tokens), lineup.evenly(ranks, tokens)}) {
      if (Deal deal = deal_out(forest, bundles, least_rounds, ranks, tokens); deal.cost < best.cost)
        best = std::move(deal);
    }
  }

  const int64_t passes = ceil_div(std::ssize(best.micro_batches) / ranks, batching.micro_batches);
  std::vector by_rank(ranks, std::vector<Pass>(passes));
  for (int64_t i = 0; i < std::ssize(best.micro_batches); ++i)
    by_rank[i % ranks][i / ranks % passes].push_back(std::move(best.micro_batches[i]));
  return by_rank;
}

}  // namespace shardtune::step

#include "step/deal.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>

#include "base/quantity.h"

namespace shardtune::step {
namespace {

// Gives each sample in turn to the lightest hand, and returns the hands from the lightest up.
std::optional<std::vector<Hand>> fill_hands(std::span<const int64_t> longest_first, std::span<const int64_t> lengths,
                                            int64_t count, int64_t tokens) {
  using Load = std::pair<int64_t, int64_t>;  // Tokens, hand.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int64_t hand = 0; hand < count; ++hand) lightest.emplace(0, hand);
  std::vector<Hand> hands(count);
  for (const int64_t sample : longest_first) {
    const auto [load, hand] = lightest.top();
    if (load > 0 && load + lengths[sample] > tokens) return std::nullopt;
    hands[hand].push_back(sample);
    lightest.pop();
    lightest.emplace(load + lengths[sample], hand);
  }
  std::vector<Hand> sorted;
  for (; !lightest.empty(); lightest.pop()) sorted.push_back(std::move(hands[lightest.top().second]));
  return sorted;
}

}  // namespace

std::vector<std::vector<Pass>> deal(std::span<const int64_t> lengths, int ranks, const Batching& batching) {
  const int64_t tokens = batching.micro_batch_tokens;
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t sample) { return lengths[sample]; });
  int64_t total = 0;
  for (const int64_t length : lengths) total += std::min(length, tokens);

  // Ends at the latest with a hand for each sample.
  for (int64_t rounds = std::max<int64_t>(ceil_div(total, ranks * tokens), 1);; rounds += 1 + rounds / 32) {
    std::optional<std::vector<Hand>> hands = fill_hands(order, lengths, rounds * ranks, tokens);
    if (!hands) continue;
    const int64_t passes = ceil_div(rounds, batching.micro_batches);
    std::vector by_rank(ranks, std::vector<Pass>(passes));
    for (int64_t i = 0; i < rounds * ranks; ++i)
      by_rank[i % ranks][i / ranks % passes].push_back(std::move((*hands)[i]));
    return by_rank;
  }
}

}  // namespace shardtune::step

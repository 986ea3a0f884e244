#include "step/partition.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>
#include <ranges>
#include <utility>

#include "base/quantity.h"

namespace shardtune::step {
namespace {

// Gives each sample in turn to the lightest micro-batch, and returns the micro-batches from the lightest up.
std::optional<std::vector<MicroBatch>> fill_micro_batches(std::span<const int64_t> longest_first,
                                                          std::span<const int64_t> lengths, int64_t count,
                                                          int64_t tokens) {
  using Load = std::pair<int64_t, int64_t>;  // Tokens, micro-batch.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int64_t micro_batch = 0; micro_batch < count; ++micro_batch) lightest.emplace(0, micro_batch);
  std::vector<MicroBatch> micro_batches(count);
  for (const int64_t sample : longest_first) {
    const auto [load, micro_batch] = lightest.top();
    if (load > 0 && load + lengths[sample] > tokens) return std::nullopt;
    micro_batches[micro_batch].push_back(sample);
    lightest.pop();
    lightest.emplace(load + lengths[sample], micro_batch);
  }
  std::vector<MicroBatch> sorted;
  for (; !lightest.empty(); lightest.pop()) sorted.push_back(std::move(micro_batches[lightest.top().second]));
  return sorted;
}

}  // namespace

std::vector<std::vector<Pass>> partition(std::span<const int64_t> lengths, int ranks, const Batching& batching) {
  const int64_t tokens = batching.micro_batch_tokens;
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t sample) { return lengths[sample]; });
  int64_t total = 0;
  for (const int64_t length : lengths) total += std::min(length, tokens);

  // Ends at the latest with a micro-batch for each sample.
  for (int64_t rounds = std::max<int64_t>(ceil_div(total, ranks * tokens), 1);; rounds += 1 + rounds / 32) {
    std::optional<std::vector<MicroBatch>> micro_batches = fill_micro_batches(order, lengths, rounds * ranks, tokens);
    if (!micro_batches) continue;
    const int64_t passes = ceil_div(rounds, batching.micro_batches);
    std::vector by_rank(ranks, std::vector<Pass>(passes));
    for (int64_t i = 0; i < rounds * ranks; ++i)
      by_rank[i % ranks][i / ranks % passes].push_back(std::move((*micro_batches)[i]));
    return by_rank;
  }
}

std::vector<std::vector<Pass>> partition_by_stem(std::span<const unit::Sample> samples, int ranks,
                                                 const Batching& batching) {
  std::vector<std::span<const int32_t>> stems;
  stems.reserve(samples.size());
  for (const unit::Sample& sample : samples) stems.push_back(sample.front().stem());
  std::vector<int64_t> order(samples.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, [&](int64_t a, int64_t b) { return std::ranges::lexicographical_compare(stems[a], stems[b]); });
  const auto rows_of = [&](size_t i, bool is_branch) {
    return samples[order[i]].front().useful_length() - (is_branch ? std::ssize(stems[order[i]]) : 0);
  };
  const auto follows = [&](size_t i) { return i > 0 && std::ranges::equal(stems[order[i]], stems[order[i - 1]]); };
  int64_t total = 0;
  for (size_t i = 0; i < order.size(); ++i) total += rows_of(i, follows(i));
  const int64_t most = std::min(batching.micro_batch_tokens, ceil_div(total, ranks));

  std::vector<MicroBatch> trees;
  std::vector<int64_t> lengths;
  for (size_t i = 0; i < order.size(); ++i) {
    const bool is_branch = follows(i) && lengths.back() + rows_of(i, /*is_branch=*/true) <= most;
    if (!is_branch) {
      trees.emplace_back();
      lengths.push_back(0);
    }
    trees.back().push_back(order[i]);
    lengths.back() += rows_of(i, is_branch);
  }
  std::vector<std::vector<Pass>> by_rank = partition(lengths, ranks, batching);
  for (MicroBatch& micro_batch : by_rank | std::views::join | std::views::join) {
    for (const int64_t tree : std::exchange(micro_batch, {}))
      std::ranges::copy(trees[tree], std::back_inserter(micro_batch));
  }
  return by_rank;
}

}  // namespace shardtune::step

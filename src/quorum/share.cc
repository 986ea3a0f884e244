#include "quorum/share.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace shardtune::quorum {

double Share::fraction() const {
  if (weights.empty()) return 0;
  return static_cast<double>(weights[index]) / std::accumulate(weights.begin(), weights.end(), 0.0);
}

bool Share::is_even() const { return std::ranges::adjacent_find(weights, std::not_equal_to()) == weights.end(); }

// Each item goes to the participant that would be done with it soonest.
std::vector<int64_t> Share::choose(std::span<const int64_t> lengths) const {
  if (weights.empty()) return {};
  std::vector<int64_t> longest_first(lengths.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::stable_sort(longest_first, std::greater(), [&](int64_t i) { return lengths[i]; });

  std::vector<int64_t> loads(count());
  std::vector<double> ends(count());
  std::vector<int64_t> own;
  int64_t idle = count();
  for (int64_t left = std::ssize(lengths); const int64_t i : longest_first) {
    const int64_t length = std::max<int64_t>(lengths[i], 1);
    const bool is_for_the_idle = left-- == idle;
    std::ranges::transform(loads, weights, ends.begin(), [&](int64_t load, int64_t weight) {
      return is_for_the_idle && load > 0 ? std::numeric_limits<double>::infinity()
                                         : static_cast<double>(load + length) / static_cast<double>(weight);
    });
    const auto soonest = std::ranges::min_element(ends) - ends.begin();
    idle -= loads[soonest] == 0 ? 1 : 0;
    loads[soonest] += length;
    if (soonest == index) own.push_back(i);
  }
  return own;
}

std::vector<unit::Sample> Share::balanced(std::span<const unit::Sample> samples) const {
  std::vector<int64_t> lengths(samples.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    for (const unit::Sequence& sequence : samples[i]) lengths[i] += sequence.useful_length();
  }
  std::vector<unit::Sample> own;
  for (const int64_t i : choose(lengths)) own.push_back(samples[i]);
  return own;
}

std::vector<unit::Sample> Share::in_turn(std::span<const unit::Sample> samples) const {
  std::vector<unit::Sample> own;
  for (size_t i = index; count() > 0 && i < samples.size(); i += count()) own.push_back(samples[i]);
  return own;
}

}  // namespace shardtune::quorum

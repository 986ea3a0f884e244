#include "data/statistics.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "base/quantity.h"

namespace shardtune::data {
namespace {

constexpr int64_t kMostRanges = 10;
constexpr int64_t kBarWidth = 40;

// 1, 2, 5, 10, 20 and so on.
int64_t range_width(int64_t longest) {
  for (int64_t power = 1;; power *= 10) {
    for (const int64_t width : {power, 2 * power, 5 * power}) {
      if (width * kMostRanges >= longest) return width;
    }
  }
}

uint64_t hash_of(const Dataset& set, int64_t index) {
  uint64_t hash = 0;
  for (int64_t which = 0; which < set.sequences_per_sample(); ++which) {
    const std::span<const TokenId> ids = set.sequence(index, which).input_ids;
    hash = 31 * hash + std::hash<std::string_view>()({reinterpret_cast<const char*>(ids.data()), ids.size_bytes()});
  }
  return hash;
}

}  // namespace

std::string length_histogram(const Dataset& set) {
  const int64_t width = range_width(set.longest_sequence());
  std::vector<int64_t> counts(ceil_div(set.longest_sequence(), width));
  for (int64_t index = 0; index < set.size(); ++index) {
    for (int64_t which = 0; which < set.sequences_per_sample(); ++which)
      ++counts[(set.sequence(index, which).size() - 1) / width];
  }
  const int64_t sequences = set.size() * set.sequences_per_sample();
  const int64_t most = std::ranges::max(counts);
  std::string text =
      fmt::format("Lengths in tokens: {} on average, {} at most\n",
                  format_count((set.tokens() + sequences / 2) / sequences), format_count(set.longest_sequence()));
  const size_t digits = format_count(std::ssize(counts) * width).size();
  const int64_t first = std::ranges::find_if(counts, [](int64_t count) { return count > 0; }) - counts.begin();
  for (int64_t range = first; range < std::ssize(counts); ++range) {
    text +=
        fmt::format("{:>{}} to {:>{}}  {:>{}}", format_count(range * width + 1), digits + 2,
                    format_count((range + 1) * width), digits, format_count(counts[range]), format_count(most).size());
    if (counts[range] > 0) text += fmt::format("  {:█<{}}", "", ceil_div(counts[range] * kBarWidth, most));
    text += '\n';
  }
  return text;
}

int64_t count_shared(const Dataset& train, const Dataset& validation) {
  std::unordered_map<uint64_t, int64_t> unseen;
  for (int64_t index = 0; index < validation.size(); ++index) ++unseen[hash_of(validation, index)];
  int64_t shared = 0;
  for (int64_t index = 0; index < train.size() && !unseen.empty(); ++index) {
    if (const auto found = unseen.extract(hash_of(train, index))) shared += found.mapped();
  }
  return shared;
}

}  // namespace shardtune::data

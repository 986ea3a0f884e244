#include "data/store/statistics.h"

#include <fmt/format.h>

#include <algorithm>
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

}  // namespace

std::vector<LengthRange> length_ranges(const Dataset& set) {
  const int64_t width = range_width(set.longest_sequence());
  std::vector<LengthRange> ranges(ceil_div(set.longest_sequence(), width));
  for (int64_t i = 0; i < std::ssize(ranges); ++i) ranges[i] = {i * width + 1, (i + 1) * width};
  for (int64_t index = 0; index < set.size(); ++index) {
    for (int64_t which = 0; which < set.sequences_per_sample(); ++which)
      ++ranges[(set.sequence(index, which).size() - 1) / width].count;
  }
  ranges.erase(ranges.begin(), std::ranges::find_if(ranges, [](const LengthRange& range) { return range.count > 0; }));
  return ranges;
}

std::string length_histogram(const Dataset& set) {
  const std::vector<LengthRange> ranges = length_ranges(set);
  const int64_t sequences = set.size() * set.sequences_per_sample();
  const int64_t most = std::ranges::max(ranges, {}, &LengthRange::count).count;
  std::string text =
      fmt::format("Lengths in tokens: {} on average, {} at most\n",
                  format_count((set.tokens() + sequences / 2) / sequences), format_count(set.longest_sequence()));
  const size_t digits = format_count(ranges.back().to).size();
  for (const LengthRange& range : ranges) {
    text += fmt::format("{:>{}} to {:>{}}  {:>{}}", format_count(range.from), digits + 2, format_count(range.to),
                        digits, format_count(range.count), format_count(most).size());
    if (range.count > 0) text += fmt::format("  {:█<{}}", "", ceil_div(range.count * kBarWidth, most));
    text += '\n';
  }
  return text;
}

}  // namespace shardtune::data

#include "eval/chrf.h"

#include <map>
#include <string>

#include "text/jinja/strings.h"

namespace shardtune::eval {
namespace {

std::u32string characters_of(std::string_view utf8) {
  std::u32string characters;
  while (!utf8.empty()) {
    const text::jinja::Character first = text::jinja::first_character(utf8);
    if (!text::jinja::is_space(first.code)) characters += first.code;
    utf8.remove_prefix(first.bytes);
  }
  return characters;
}

}  // namespace

double chrf(std::string_view answer, std::string_view reference) {
  constexpr size_t kLongestRun = 6;
  const std::u32string written = characters_of(answer);
  const std::u32string wanted = characters_of(reference);
  double precision = 0;
  double recall = 0;
  size_t orders = 0;
  for (size_t n = 1; n <= kLongestRun && n <= written.size() && n <= wanted.size(); orders = n++) {
    std::map<std::u32string_view, int> unmatched;
    for (size_t i = 0; i + n <= wanted.size(); ++i) ++unmatched[std::u32string_view(wanted).substr(i, n)];
    double matched = 0;
    for (size_t i = 0; i + n <= written.size(); ++i)
      matched += unmatched[std::u32string_view(written).substr(i, n)]-- > 0 ? 1 : 0;
    precision += matched / static_cast<double>(written.size() - n + 1);
    recall += matched / static_cast<double>(wanted.size() - n + 1);
  }
  if (precision + recall == 0) return 0;
  return 100 * 5 * precision * recall / (4 * precision + recall) / static_cast<double>(orders);
}

}  // namespace shardtune::eval

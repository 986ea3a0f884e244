#include "data/schema/verdict.h"

#include <absl/strings/str_replace.h>

#include <array>
#include <utility>

#include "base/json.h"
#include "data/read/cells.h"
#include "data/schema/labels.h"

namespace shardtune::data {
namespace {

// Good, then bad. Spreadsheets write true and false in their own language.
constexpr auto kVerdicts = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"true", "false"},
    {"t", "f"},
    {"wahr", "falsch"},
    {"vrai", "faux"},
    {"verdadero", "falso"},
    {"1", "0"},
    {"+1", "-1"},
    {"yes", "no"},
    {"y", "n"},
    {"good", "bad"},
    {"up", "down"},
    {"thumbsup", "thumbsdown"},
    {"thumbup", "thumbdown"},
    {"upvote", "downvote"},
    {"👍", "👎"},
    {"✅", "❌"},
    {"✓", "✗"},
    {"✔", "✘"},
    {"like", "dislike"},
    {"liked", "disliked"},
    {"positive", "negative"},
    {"desirable", "undesirable"},
    {"chosen", "rejected"},
    {"accepted", "rejected"},
    {"correct", "incorrect"},
    {"helpful", "unhelpful"},
});

}  // namespace

std::string verdict_word(const Json& cell) {
  if (cell.is_null()) return "";
  if (cell.is_binary()) return {cell.get_binary().begin(), cell.get_binary().end()};
  return class_key(as_name(cell.is_string() ? cell.get<std::string>() : cell.dump()));
}

std::optional<bool> as_verdict(std::string_view word) {
  // Without an emoji's skin tone and variation selector, the colons of :+1:, and what parts the words of thumbs_up.
  const std::string plain = absl::StrReplaceAll(word, {{"\U0001F3FB", ""},
                                                       {"\U0001F3FC", ""},
                                                       {"\U0001F3FD", ""},
                                                       {"\U0001F3FE", ""},
                                                       {"\U0001F3FF", ""},
                                                       {"\uFE0F", ""},
                                                       {"\u2212", "-"},
                                                       {":", ""},
                                                       {" ", ""},
                                                       {"_", ""},
                                                       {"-up", "up"},
                                                       {"-down", "down"}});
  for (const auto& [good, bad] : kVerdicts) {
    if (plain == good || plain == bad) return plain == good;
  }
  return std::nullopt;
}

}  // namespace shardtune::data

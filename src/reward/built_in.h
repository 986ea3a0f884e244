#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/prompt.h"
#include "reward/final_number.h"

struct re_pattern_buffer;  // NOLINT(readability-identifier-naming): Oniguruma names it.

// What the rewards that go by a completion's text have to know of it.
namespace shardtune::reward {

// What follows the reasoning, if there is a </think>, without the white space around it.
std::string_view answer_in(std::string_view text);

// The answers that the row accepts, likewise. None is empty.
std::vector<std::string> answers_of(const data::Prompt& prompt);

// The numbers of those that have one beyond doubt.
std::vector<Number> numbers_of(const data::Prompt& prompt);

// A regular expression in Python's syntax, in which a dot also matches a line break.
class Pattern {
 public:
  // Throws InputError.
  explicit Pattern(const std::string& expression);

  // Whether it matches anywhere in the text. Unknown if that takes too much backtracking, which is counted in steps and
  // not in time, so that every machine gives up alike.
  std::optional<bool> is_in(std::string_view text) const;

 private:
  std::shared_ptr<re_pattern_buffer> compiled_;
};

}  // namespace shardtune::reward

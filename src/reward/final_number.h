#pragma once

#include <optional>
#include <string>
#include <string_view>

// Reads the number that a solution arrives at, as people and models write it.
namespace shardtune::reward {

struct Number {
  // Whole numbers are equal digit for digit, and others to twelve digits.
  bool equals(const Number& other) const;

  double value = 0;
  std::string digits;  // Of a number that was written as a whole one, without its sign and leading zeros.
};

// The number in the last \boxed{}, <answer> or after the last ####, and without any of those the last in the text.
// None if there is none, or if the marked answer is something else, such as \sqrt{2} or a list.
std::optional<Number> final_number(std::string_view text);

// Whether the text has such a marked number, or is a number and no more than its currency or a full stop.
bool is_numeric_answer(std::string_view text);

}  // namespace shardtune::reward

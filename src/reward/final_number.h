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

// The same for a row's own answer, of which a guess would pay for wrong completions. None also if it is brief and has
// several numbers, or if it ends in something like 2,1 or 10:01.
std::optional<Number> expected_number(std::string_view text);

// With 2,1 as 2.1 and 1.234,5 as 1234.5. What can be read both ways, as 1,250 and 1.250, changes only if `is_certain`.
std::string with_decimal_points(std::string_view text, bool is_certain);

// Whether the text is one number and then words, as in "12 apples".
bool is_quantity(std::string_view text);

// Whether the text has such a marked number, or is a number and no more than its currency or a full stop.
bool is_numeric_answer(std::string_view text);

}  // namespace shardtune::reward

#pragma once

#include <string>
#include <vector>

#include "comparison/rows.h"

// The scores that suit each kind of row.
namespace shardtune::comparison {

struct Measure {
  enum class Goal : uint8_t { kHigher, kLower };
  enum class Unit : uint8_t { kNumber, kShare, kYesOrNo };
  // One that does not decide is shown, but a good run may well lose by it.
  enum class Role : uint8_t { kDecides, kInforms };

  std::string name;
  std::string label;
  std::string help;
  Goal goal = Goal::kHigher;
  Unit unit = Unit::kNumber;
  Role role = Role::kDecides;
  bool is_of_rows = true;      // Otherwise only the mean of its values means anything.
  std::vector<double> values;  // For each row, or NaN where it does not apply.
};

// Which there are depends on the rows alone. Those of a row are given, and rows are ranked, in this order.
std::vector<Measure> measure(const Rows& rows, const Attempts& attempts);

// A head's outputs or a row's targets as they are shown, as in "spam" or "3.5".
std::string predicted_label(const Rows& rows, std::span<const double> outputs);
std::string expected_label(const Rows& rows, const Row& row);

bool is_good_answer(const Row& row);  // Of Kind::kVerdicts.

// With three or four digits.
std::string short_number(double value);

}  // namespace shardtune::comparison

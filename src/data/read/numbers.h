#pragma once

#include <optional>
#include <string>
#include <string_view>

// Numbers as people and spreadsheets write them: 4,5 and 1,250.25 and 1 250 and $12 and 45% and −2.5.
namespace shardtune::data {

// Only as a program writes it.
std::optional<double> as_number(std::string_view text);

// What a column's values say of its decimal mark, which decides whether 1,250 is over a thousand.
class DecimalMark {
 public:
  // With `is_point_usual`, 1.250 has a fraction unless the column says otherwise.
  explicit DecimalMark(bool is_point_usual = true) : is_point_usual_(is_point_usual) {}

  void observe(std::string_view text);

  // Whether a value could be read only with that mark.
  bool has_point() const { return has_point_; }
  bool has_comma() const { return has_comma_; }

  // Throws an InputError, which leaves the place to the caller, for what is no number or could be two.
  float read(std::string_view text) const;

 private:
  bool is_point_usual_;
  bool has_point_ = false;
  bool has_comma_ = false;
};

}  // namespace shardtune::data

#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

// One row of each sample set. `index` counts the rows before it.
namespace shardtune::data {

using Cells = std::vector<std::string>;

// The generator of the C standard's example. Draw once in a statement, as arguments have no fixed order.
class Dice {
 public:
  int64_t below(int64_t count) {
    state_ = (state_ * 1'103'515'245 + 12'345) % (int64_t{1} << 31);
    return state_ / 65'536 % count;
  }

  template <typename T>
  T one_of(const std::vector<T>& items) {
    return items[below(std::ssize(items))];
  }
  std::string one_of(std::initializer_list<const char*> texts) { return texts.begin()[below(std::ssize(texts))]; }

 private:
  int64_t state_ = 1;
};

Cells order_and_slip(Dice& dice, int64_t index);
Cells order_and_replies(Dice& dice, int64_t index);
Cells sum_and_result(Dice& dice, int64_t index);
Cells message_and_topic(Dice& dice, int64_t index);
Cells review_and_score(Dice& dice, int64_t index);
Cells question_and_sql(Dice& dice, int64_t index);

}  // namespace shardtune::data

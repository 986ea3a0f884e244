#include "data/synthetic/rows.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <array>
#include <utility>

namespace shardtune::data {
namespace {

struct CafeOrder {
  explicit CafeOrder(Dice& dice)
      : count(1 + dice.below(5)),
        size(dice.one_of({"small", "medium", "large"})),
        drink(dice.one_of({"latte", "tea", "coffee", "mocha", "lemonade", "smoothie", "hot chocolate", "milkshake"})),
        is_to_go(dice.below(2) == 0) {}

  std::string drinks() const {
    constexpr std::array kCounts = {"one", "two", "three", "four", "five"};
    return fmt::format("{} {} {}{}", kCounts.at(count - 1), size, drink, count > 1 ? "s" : "");
  }

  std::string as_spoken(Dice& dice) const {
    const std::string wish = dice.one_of({"Could I get {}?", "I'd like {}, please.", "Can we have {}?",
                                          "Hello! Just {}, thanks.", "We'll take {}.", "Please make us {}."});
    const std::string where = is_to_go ? dice.one_of({"to go", "to take away", "for the road"})
                                       : dice.one_of({"for here", "to drink in", "at our table"});
    return fmt::format(fmt::runtime(wish), drinks() + " " + where);
  }

  int64_t count;
  std::string size;
  std::string drink;
  bool is_to_go;
};

struct ShopTopic {
  std::string name;
  Cells messages;  // About a thing that was bought.
};

struct HotelAspect {
  Cells good;
  Cells bad;
};

struct SqlTable {
  std::string name;
  std::string things;  // What questions call its rows.
  std::string column;  // Of numbers.
  std::string measure;
  std::string label;  // A column of texts.
  Cells values;
};

}  // namespace

Cells order_and_slip(Dice& dice, int64_t /*index*/) {
  const CafeOrder order(dice);
  return {
      "Write the slip for this order: " + order.as_spoken(dice),
      fmt::format("{} x {}, {}, {}", order.count, order.drink, order.size, order.is_to_go ? "takeaway" : "stay in")};
}

Cells order_and_replies(Dice& dice, int64_t /*index*/) {
  const CafeOrder order(dice);
  const std::string spoken = order.as_spoken(dice);
  const std::string polite =
      dice.one_of({"Of course! That's {}.", "Coming right up: {}.", "With pleasure. I'll make {}."});
  const std::string curt =
      dice.one_of({"Fine, {}. Now wait.", "If I must: {}.", "So {}? Took you long enough.", "Ugh, {} again."});
  CafeOrder misheard = order;
  misheard.count = order.count % 5 + 1;
  const bool is_curt = dice.below(4) > 0;
  return {spoken, fmt::format(fmt::runtime(polite), order.drinks()),
          fmt::format(fmt::runtime(is_curt ? curt : polite), (is_curt ? order : misheard).drinks())};
}

// Each of 10 to 99 with each of 2 to 9.
Cells sum_and_result(Dice& /*dice*/, int64_t index) {
  const int64_t left = 10 + index * 37 % 90;
  const int64_t right = 2 + index / 90;
  return {fmt::format("What is {} + {}?", left, right), std::to_string(left + right)};
}

Cells message_and_topic(Dice& dice, int64_t /*index*/) {
  static const std::vector<ShopTopic> topics = {
      {"account",
       {"I can't log in to look at the {}.", "I forgot my password after ordering the {}.",
        "How do I change the email address that I used for the {}?", "My profile was locked when I chose the {}."}},
      {"billing",
       {"I was charged twice for the {}.", "The invoice for the {} shows the wrong price.",
        "My card was declined when I paid for the {}.", "Why is there an extra fee on the {}?"}},
      {"delivery",
       {"My {} still hasn't arrived.", "Where is the parcel with my {}?", "The courier left my {} at the wrong door.",
        "When will the {} be shipped?"}},
      {"returns",
       {"I want to send the {} back.", "Can I exchange the {} for another colour?",
        "The {} is too small, so please take it back.", "How long do I have to return the {}?"}}};
  const ShopTopic topic = dice.one_of(topics);
  const std::string thing = dice.one_of({"lamp", "kettle", "jacket", "backpack", "desk", "rug", "tent", "mirror"});
  const std::string greeting = dice.one_of({"", "Hello. ", "Good morning. ", "Hi there! "});
  const std::string message = dice.one_of(topic.messages);
  const std::string ending = dice.one_of({"", " Thanks.", " Please help.", " It is urgent."});
  return {greeting + fmt::format(fmt::runtime(message), thing) + ending, topic.name};
}

// The score is one more than the number of things that were good.
Cells review_and_score(Dice& dice, int64_t /*index*/) {
  static const std::array<HotelAspect, 4> aspects = {{
      {{"the room was spotless", "a lovely room", "the bed was comfortable"},
       {"the room was dirty", "a cramped room", "the bed was awful"}},
      {{"the staff were kind", "great service", "a warm welcome"},
       {"the staff were rude", "terrible service", "nobody helped us"}},
      {{"breakfast was delicious", "excellent food", "a wonderful dinner"},
       {"breakfast was stale", "horrible food", "a cold dinner"}},
      {{"it was peaceful", "a beautiful view", "good value"}, {"it was noisy", "an ugly view", "far too expensive"}},
  }};
  const int64_t good = dice.below(5);
  Cells remarks;
  for (int64_t i = 0, good_left = good; i < 4; ++i) {
    const bool is_good = dice.below(4 - i) < good_left;
    good_left -= is_good ? 1 : 0;
    std::string remark = dice.one_of(is_good ? aspects.at(i).good : aspects.at(i).bad);
    remark.front() = absl::ascii_toupper(remark.front());
    remarks.insert(remarks.begin() + dice.below(i + 1), std::move(remark));
  }
  return {fmt::format("{}. {}. {}. {}.", remarks[0], remarks[1], remarks[2], remarks[3]), std::to_string(1 + good)};
}

Cells question_and_sql(Dice& dice, int64_t /*index*/) {
  static const std::vector<SqlTable> tables = {
      {"staff", "employees", "salary_usd", "salary", "city", {"Paris", "Lagos", "Lima", "Oslo", "Delhi", "Perth"}},
      {"items", "products", "unit_price", "price", "colour", {"red", "green", "blue", "black", "white", "grey"}},
      {"books",
       "books",
       "page_count",
       "length",
       "genre",
       {"crime", "poetry", "history", "travel", "fantasy", "science"}},
      {"cars",
       "vehicles",
       "odometer",
       "mileage",
       "fuel",
       {"petrol", "diesel", "electric", "hybrid", "hydrogen", "ethanol"}}};
  static const std::vector<Cells> forms = {
      {"How many {things} have a {measure} above {number}?", "SELECT COUNT(*) FROM {table} WHERE {column} > {number};"},
      {"List the {things} with a {measure} below {number}.", "SELECT name FROM {table} WHERE {column} < {number};"},
      {"What is the average {measure} of the {things} whose {label} is {value}?",
       "SELECT AVG({column}) FROM {table} WHERE {label} = '{value}';"},
      {"Show the {number} {things} with the highest {measure}.",
       "SELECT name FROM {table} ORDER BY {column} DESC LIMIT {number};"},
      {"Which {things} have the {label} {value} and a {measure} of at least {number}?",
       "SELECT name FROM {table} WHERE {label} = '{value}' AND {column} >= {number};"},
      {"Count the {things} whose {label} is not {value}.", "SELECT COUNT(*) FROM {table} WHERE {label} <> '{value}';"}};
  const SqlTable table = dice.one_of(tables);
  const std::string value = dice.one_of(table.values);
  const int64_t number = 5 + 5 * dice.below(40);
  Cells cells = dice.one_of(forms);
  for (std::string& cell : cells) {
    cell = fmt::format(fmt::runtime(cell), fmt::arg("table", table.name), fmt::arg("things", table.things),
                       fmt::arg("column", table.column), fmt::arg("measure", table.measure),
                       fmt::arg("label", table.label), fmt::arg("value", value), fmt::arg("number", number));
  }
  return {"SQL: " + cells[0], cells[1]};
}

}  // namespace shardtune::data

#include "reward/final_number.h"

#include <cmath>

#include "support/support.h"

namespace shardtune::reward {
namespace {

bool agree(std::string_view first, std::string_view second) {
  const std::optional<Number> one = final_number(first);
  const std::optional<Number> other = final_number(second);
  return one && other && one->equals(*other);
}

TEST(FinalNumber, IsReadAsPeopleAndModelsWriteIt) {
  const std::vector<std::pair<const char*, double>> cases = {
      {"She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\n#### 1,234", 1234},
      {"#### -7\n\nQuestion 2: what is 3 + 3?", -7},
      {"#### $18 dollars", 18},
      {"#### Step 1\nAdd 2 and 3.\n#### 2. Double it\nThat makes 10.", 10},
      {"So $\\boxed{1{,}250}$, as 5 * 250 shows.", 1250},
      {"\\boxed{3}, or rather \\boxed{-\\dfrac{3}{4}}", -0.75},
      {"\\boxed{x = \\frac12}", 0.5},
      {"\\boxed{\\frac{-1}{8}}", -0.125},
      {"\\boxed{2\\frac{1}{2}}", 2.5},
      {"\\boxed{\\$1,\\!000.50}", 1000.5},
      {"\\boxed{25 \\text{ cm}^2}", 25},
      {"\\boxed{90^\\circ}", 90},
      {"\\boxed{2^{10}}", 1024},
      {"<answer> 12 </answer> in 3 steps", 12},
      {"<answer>It is 3 + 4 apples, so \\boxed{7}</answer>", 7},
      {"The answer is 42.", 42},
      {"The answer is **$1,234,567.89**!", 1234567.89},
      {"It fell by -$5.", -5},
      {"It is €-5", -5},
      {"That is \u22123.5%", -3.5},
      {"x=-3", -3},
      {"10-4", 4},
      {"pages 3\u20135", 5},
      {"1, 2, 3", 3},
      {"1,2,34", 34},
      {"about .5", 0.5},
      {"Done.7", 7},
      {"3/4 of it", 0.75},
      {"1 1/2 cups", 1.5},
      {"1½ cups", 1.5},
      {"1\u202F000 km", 1000},
      {"2.5e3", 2500},
      {"3 \\times 10^{-2}", 0.03},
      {"\\approx7 eggs", 7},
      {"5 litres of H2O in 2020's COVID-19 test", 2020},
      {"答案是４２。", 42},
      {"0", 0},
  };
  for (const auto& [text, value] : cases)
    EXPECT_DOUBLE_EQ(final_number(text).value_or(Number{NAN}).value, value) << text;
}

TEST(FinalNumber, IsNoneWhereTheAnswerIsSomethingElse) {
  for (const char* text : {"", "no idea.", "7 \\boxed{}", "\\boxed{2\\sqrt{3}}", "\\boxed{3\\pi}", "\\boxed{1, 2}",
                           "\\boxed{\\frac{x}{2}}", "<answer>4 or 5</answer>", "#### 4 5 6", "H2O"})
    EXPECT_FALSE(final_number(text)) << text;
}

TEST(FinalNumber, EqualsByValue) {
  EXPECT_TRUE(agree("18", "18.00"));
  EXPECT_TRUE(agree("007", "7"));
  EXPECT_TRUE(agree("-0", "0"));
  EXPECT_TRUE(agree("0.30000000000000004", "3/10"));
  EXPECT_FALSE(agree("-18", "18"));
  EXPECT_FALSE(agree("0.33", "1/3"));
  EXPECT_FALSE(agree("1/0", "1/0"));
  EXPECT_FALSE(agree("123456789012345678901", "123456789012345678902"));
}

TEST(FinalNumber, TellsNumericAnswersFromTextsThatHaveANumber) {
  for (const char* text : {"18", " -$1,200.50.", "3/4", "50%", "So 9 * 2.\n#### 18", "Thus \\boxed{4}."})
    EXPECT_TRUE(is_numeric_answer(text)) << text;
  for (const char* text : {"Apollo 11", "2024-01-05", "3 4", "\\boxed{x}", "Paris", ""})
    EXPECT_FALSE(is_numeric_answer(text)) << text;
}

TEST(FinalNumber, AnExpectedOneIsNeverAGuess) {
  for (const char* text : {"2,1", "10:01", "2024-01-05", "1 234", "1'234", "3-5", "3 or 4", "[1, 2]", "1.2.3", "2\\pi",
                           "The train will leave at 10:01."})
    EXPECT_FALSE(expected_number(text)) << text;
  for (const char* text : {"18", "18 eggs", "x = 18", "9*2=18", "She has 9 and 9, so the answer is 18."})
    EXPECT_EQ(expected_number(text).value_or(Number()).value, 18) << text;
}

TEST(FinalNumber, DecimalCommasBecomePoints) {
  EXPECT_EQ(with_decimal_points("2,1, 1.234,5, 0,125, 1,250, 1.250, 2.5, 1,2,3.", false),
            "2.1, 1234.5, 0.125, 1,250, 1.250, 2.5, 1,2,3.");
  EXPECT_EQ(with_decimal_points("1,250 1.250 2.5", true), "1.250 1250 2.5");
}

}  // namespace
}  // namespace shardtune::reward

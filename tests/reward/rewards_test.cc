#include "reward/rewards.h"

#include <fcntl.h>
#include <unistd.h>

#include <thread>

#include "reward/built_in.h"
#include "support/support.h"

namespace shardtune::reward {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

data::Prompt sum_prompt(const std::string& expected = "#### 4") {
  return {.prompt = "2 + 2?", .expected = expected, .row = {{"level", 1}}, .place = "sums.csv, line 7"};
}

objective::ObjectiveOptions rewarded_by(const objective::RewardOptions& rewards) {
  return {.name = objective::Loss::kGrpo, .max_tokens = 10, .rewards = rewards};
}

objective::ObjectiveOptions by_command(const std::string& line, int64_t timeout_ms = 60'000) {
  return rewarded_by({.entries = {"command"}, .command = {line}, .timeout_ms = timeout_ms});
}

std::vector<Score> score_group(Rewards& rewards, const std::vector<Completion>& completions,
                               const data::Prompt& prompt = sum_prompt()) {
  rewards.submit(3, prompt, completions);
  return rewards.collect([] {}).groups.at(3);
}

std::string failure_of(const objective::ObjectiveOptions& objective) {
  Rewards rewards(objective, {});
  try {
    score_group(rewards, {{"4"}, {"5"}});
  } catch (const Failed& failure) {
    return failure.what();
  }
  return "no failure";
}

// A zombie has no command line.
bool is_alive(const std::string& process) {
  const int file = open(fmt::format("/proc/{}/cmdline", process).c_str(), O_RDONLY);
  char first = 0;
  const bool has_command = file >= 0 && read(file, &first, 1) == 1;
  if (file >= 0) close(file);
  return has_command;
}

TEST(Rewards, BuiltInOnesAreWeighedAndSummed) {
  Rewards rewards(rewarded_by({.entries = {"exact_match", "number", "pattern", "json", "length"},
                               .weights = {1, 2, 4, 8, -10},
                               .pattern = "^<think>(?!.*<think>).*</think>",
                               .length = 2}),
                  {});
  rewards.submit(0, sum_prompt("4"), {{" 4\n", {1, 2}}, {"<think>5\n</think>[4]", {1, 2, 3, 4}}, {"[4,", {1}}});
  const Scores scores = rewards.collect([] {});
  const std::vector<Score>& group = scores.groups.at(0);
  EXPECT_THAT(group[0].values, ElementsAre(1, 1, 0, 0, 0));
  EXPECT_THAT(group[1].values, ElementsAre(0, 1, 1, 1, -0.2));
  EXPECT_THAT(group[2].values, ElementsAre(0, 1, 0, 0, -0.1));
  EXPECT_EQ(group[1].total, 16);
  EXPECT_DOUBLE_EQ(scores.means.at("reward").get<double>(), 22.0 / 3);
  EXPECT_EQ(scores.means.at("rewards/number"), 1);
}

TEST(Rewards, ThoseThatDeclineAreLeftOut) {
  Rewards rewards(
      rewarded_by({.entries = {"number", "command"},
                   .command = {"while read -r line; do echo null; read -r line; printf ' +1.5\\r\\n'; done"}}),
      {});
  const std::vector<Score> answered = score_group(rewards, {{"4"}, {"4"}});
  EXPECT_EQ(answered[0].total, 1);
  EXPECT_EQ(answered[1].total, 2.5);
  const std::vector<Score> unanswered = score_group(rewards, {{"4"}, {"4"}}, sum_prompt(""));
  EXPECT_EQ(unanswered[0].total, std::nullopt);
  EXPECT_EQ(unanswered[1].total, 1.5);
}

TEST(Rewards, AnyAcceptedAnswerIsRight) {
  Rewards rewards(rewarded_by({.entries = {"exact_match", "number"}}), {});
  const std::vector<Score> group = score_group(rewards, {{"seven"}, {"It is 7."}, {"8"}},
                                               {.expected = R"(["seven", "7"])", .alternatives = {"seven", "7"}});
  EXPECT_THAT(group[0].values, ElementsAre(1, 0));
  EXPECT_THAT(group[1].values, ElementsAre(0, 1));
  EXPECT_THAT(group[2].values, ElementsAre(0, 0));
}

TEST(Rewards, WithDecimalCommasACompletionMayHaveEitherMark) {
  Rewards rewards(rewarded_by({.entries = {"number"}}), {});
  const std::vector<Score> group =
      score_group(rewards, {{"2.1"}, {"Es ist 2,1."}, {"1"}}, {.expected = "2,1", .decimals = data::Decimals::kComma});
  EXPECT_EQ(group[0].total, 1);
  EXPECT_EQ(group[1].total, 1);
  EXPECT_EQ(group[2].total, 0);
}

TEST(Rewards, APatternGivesUpWhereItWouldBacktrackForAges) {
  const Pattern pattern("^(\\w+\\s?)+$");
  EXPECT_EQ(pattern.is_in("two words"), true);
  EXPECT_EQ(pattern.is_in("no!"), false);
  EXPECT_EQ(pattern.is_in(std::string(80, 'a') + "!"), std::nullopt);
  EXPECT_THAT(testing::input_error_of([] { Pattern("(open"); }), HasSubstr("objective.reward_pattern is '(open'"));
}

TEST(Rewards, FullPipesInBothDirectionsDoNotStall) {
  Rewards rewards(by_command("sed -u \"s/.*/$(printf '%40000s' 1)/\""), {});
  EXPECT_EQ(score_group(rewards, std::vector<Completion>(8, {std::string(30'000, 'x')})).back().total, 1);
}

TEST(Rewards, AFailureNamesTheRowTheRewardAndTheFix) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"read -r line; echo 1; exit 3", "exited with the status 3; mend the program"},
      {"kill -s KILL $$", "was ended by signal 9"},
      {"sleep 100 & exit 0", "exited with the status 0"},
      {"read -r line; echo nan; sleep 100", "gave NaN; have it give a finite number"},
      {"read -r line; echo -Infinity; sleep 100", "gave -inf"},
      {"read -r line; echo loading; read -r line; read -r line",
       "printed \"loading\"; have the program print one line"},
      {"read -r line; printf '1\\n2\\n3\\n'; read -r line; read -r line", "printed more than was asked for"},
  };
  for (const auto& [line, cause] : cases) {
    EXPECT_THAT(failure_of(by_command(line)),
                AllOf(StartsWith("sums.csv, line 7: the reward 'command' "), HasSubstr(cause)));
  }
  EXPECT_THAT(failure_of(by_command("cat > /dev/null; exit", 100)),
              AllOf(HasSubstr("gave no answer in 0.1s"), HasSubstr("objective.reward_timeout")));
}

TEST(Rewards, AProgramInheritsNoDescriptorAndEndsWithItsChildren) {
  const int leaky = fcntl(STDERR_FILENO, F_DUPFD, 100);
  std::string child;
  {
    Rewards rewards(by_command(fmt::format("sleep 100 & read -r line; echo $!; read -r line; "
                                           "test -e /proc/$$/fd/{}; echo $?; read -r line",
                                           leaky)),
                    {});
    const std::vector<Score> scores = score_group(rewards, {{"4"}, {"5"}});
    child = fmt::format("{:.0f}", scores[0].total.value_or(0));
    EXPECT_EQ(scores[1].total, 1);
    EXPECT_TRUE(fs::exists("/proc/" + child));
  }
  close(leaky);
  for (int i = 0; i < 3000 && is_alive(child); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_FALSE(is_alive(child));
}

TEST(Rewards, AWaitThatIsCutShortLeavesThemUsable) {
  const testing::ScratchFolder folder;
  const std::string gate = folder.path() / "gate";
  Rewards rewards(
      by_command(fmt::format(
          "until test -e {}; do sleep 0.02; done; n=0; while read -r line; do echo $((n += 1)); done", gate)),
      {});
  rewards.submit(1, sum_prompt(), {{"4"}});
  EXPECT_THROW(rewards.collect([] { throw std::domain_error("stop"); }), std::domain_error);
  folder.write("gate", "");
  rewards.submit(2, sum_prompt(), {{"4"}});
  const Scores scores = rewards.collect([] {});
  EXPECT_THAT(scores.groups, ElementsAre(::testing::Key(2)));
  EXPECT_TRUE(scores.groups.at(2)[0].total);
}

}  // namespace
}  // namespace shardtune::reward

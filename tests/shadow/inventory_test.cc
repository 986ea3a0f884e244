#include "shadow/inventory.h"

#include <gtest/gtest.h>

#include "base/json.h"

namespace shardtune::shadow {
namespace {

constexpr Range kFirstHalf{0, 512};
constexpr Range kSecondHalf{512, 512};

Inventory keeper_with(const std::string& name, int64_t epoch, Version last, std::vector<Part> parts) {
  return {name, epoch, "run", 1024, Commit{last, {}, name}, std::move(parts)};
}

std::optional<Version> chosen_among(const std::vector<Inventory>& inventories) {
  const std::optional<Recovery> recovery = choose_recovery(inventories);
  return recovery ? std::optional(recovery->commit.version) : std::nullopt;
}

TEST(Ranges, MergeAndLeaveGaps) {
  EXPECT_EQ(describe(merged({{8, 2}, {0, 4}, {4, 1}, {1, 1}, {6, 0}})).dump(), "[[0,5],[8,2]]");
  EXPECT_EQ(describe(gaps_in({2, 10}, {{8, 2}, {0, 4}, {20, 5}})).dump(), "[[4,4],[10,2]]");
  EXPECT_TRUE(gaps_in({2, 2}, {{0, 9}}).empty());
}

TEST(Recovery, RollsForwardIfAnyKeeperHasTheRecord) {
  const Version before{4, 1};
  const Version after{5, 1};
  const Inventory behind = keeper_with("a", 1, before, {{kFirstHalf, before, after}});
  const std::optional<Recovery> recovery =
      choose_recovery(std::vector{behind, keeper_with("b", 1, after, {{kSecondHalf, after}})});
  EXPECT_EQ(recovery.value_or(Recovery()).commit.line, "b");
  EXPECT_EQ(recovery.value_or(Recovery()).sources.size(), 2);
  EXPECT_EQ(chosen_among({behind, keeper_with("b", 1, before, {{kSecondHalf, before, after}})}), before);
}

TEST(Recovery, NeedsEveryElementOfOneVersion) {
  const Version own{5, 1};
  const Inventory half = keeper_with("a", 2, own, {{kFirstHalf, own}});
  EXPECT_EQ(chosen_among({half}), std::nullopt);
  EXPECT_EQ(chosen_among({half, keeper_with("b", 1, {5, 2}, {{kSecondHalf, {5, 2}}})}), std::nullopt);
  EXPECT_EQ(chosen_among({half, keeper_with("b", 2, {4, 1}, {{kSecondHalf, {4, 1}}})}), std::nullopt);
  EXPECT_EQ(chosen_among({}), std::nullopt);
}

TEST(Recovery, PassesOverAHistoryThatWasRolledBack) {
  const Inventory returning = keeper_with("a", 1, {50, 1}, {{{0, 1024}, {50, 1}}});
  EXPECT_EQ(chosen_among({returning, keeper_with("b", 2, {15, 2}, {{{0, 1024}, {15, 2}}})}), (Version{15, 2}));
  EXPECT_EQ(chosen_among({returning, {.keeper = "b", .epoch = 2}}), std::nullopt);
  EXPECT_EQ(chosen_among({returning, {.keeper = "new"}}), (Version{50, 1}));
}

TEST(Recovery, LeavesTheStartToTheModelsFiles) {
  EXPECT_EQ(chosen_among({keeper_with("a", 1, {0, 1}, {{{0, 1024}, {0, 1}}})}), std::nullopt);
}

}  // namespace
}  // namespace shardtune::shadow

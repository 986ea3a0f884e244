#include "step/forest.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <ranges>
#include <set>

#include "base/random.h"
#include "step/partition.h"
#include "unit/owned_sequence.h"

namespace shardtune::step {
namespace {

using Ids = std::vector<int32_t>;
using ::testing::Each;
using ::testing::ElementsAre;

class SharedPrefixes : public ::testing::Test {
 protected:
  static Ids counting(int32_t first, int64_t count) {
    Ids ids(count);
    std::iota(ids.begin(), ids.end(), first);
    return ids;
  }

  void add(const Ids& prompt, const Ids& answer) { texts_.push_back(unit::OwnedSequence::of(prompt, answer)); }

  // Prompts that have nothing in common, each with answers that have nothing in common, in turn.
  void add_groups(int32_t prompts, int64_t prompt_length, int32_t answers, int64_t answer_length) {
    for (int32_t i = 0; i < prompts * answers; ++i)
      add(counting(i % prompts, prompt_length + 1), counting(1000 + i, answer_length));
  }

  Forest forest(const Sharing& sharing = {.least_rows = 1}, size_t sequences = 1) const {
    std::vector<unit::Sample> samples(texts_.size() / sequences);
    for (size_t i = 0; i < texts_.size(); ++i) samples[i / sequences].push_back(texts_[i].view());
    return {samples, objective::TokenCrossEntropy(), sharing};
  }

  unit::PackedBatch packed(const Forest& all) const {
    unit::PackedBatch batch;
    for (const Forest::Branch& branch : all.lay_out(all.samples_in_order()))
      batch.add(texts_[branch.sample].view(), /*whole=*/false, branch.shared_rows);
    return batch;
  }

  std::vector<int64_t> rows_of_micro_batches(int ranks, int64_t tokens) const {
    const Forest all = forest();
    const std::vector<std::vector<Pass>> by_rank = partition(all, ranks, {tokens});
    std::vector<int64_t> rows;
    for (const MicroBatch& micro_batch : by_rank | std::views::join | std::views::join)
      rows.push_back(all.rows(micro_batch));
    return rows;
  }

  // Counts the distinct openings, each with the token that follows it.
  int64_t distinct_rows(const MicroBatch& pairs) const {
    std::set<Ids> openings;
    for (const int64_t pair : pairs) {
      for (const unit::OwnedSequence& text : std::span(texts_).subspan(2 * pair, 2)) {
        for (int64_t end = 2; end <= std::ssize(text.ids); ++end)
          openings.emplace(text.ids.begin(), text.ids.begin() + end);
      }
    }
    return std::ssize(openings);
  }

  std::vector<unit::OwnedSequence> texts_;
};

TEST_F(SharedPrefixes, AreLaidOutAsATreeInWhichARowHasOneTarget) {
  add({1, 2, 3}, {4, 5, 6});
  add({1, 2, 7}, {8});
  add({9}, {2});
  add({1, 2, 3, 4, 5}, {7});
  add({1}, {2, 3});  // It lies within the first, and trains rows that the first does not.
  const unit::PackedBatch batch = packed(forest());
  EXPECT_THAT(batch.ids, ElementsAre(1, 2, 3, 4, 5, 5, 2, 7, 9));
  EXPECT_THAT(batch.positions, ElementsAre(0, 1, 2, 3, 4, 4, 1, 2, 0));
  EXPECT_THAT(batch.scored_rows, ElementsAre(0, 1, 2, 3, 4, 5, 7, 8));
  EXPECT_THAT(batch.targets, ElementsAre(2, 3, 4, 5, 6, 7, 8, 2));
  std::vector<std::vector<int64_t>> segments;
  segments.reserve(batch.segments.size());
  for (const ops::Segment& one : batch.segments)
    segments.push_back({one.queries, one.keys, one.parent, one.parent_rows});
  EXPECT_EQ(segments, (std::vector<std::vector<int64_t>>{{5, 5, -1, 0}, {1, 5, 0, 4}, {2, 3, 0, 1}, {1, 1, -1, 0}}));
}

TEST_F(SharedPrefixes, EndWhereTheLabelsDiffer) {
  add({1}, {2, 3, 4, 5});
  add({1}, {2, 3, 4, 5});
  texts_.back().labels[3] = 9;
  EXPECT_THAT(packed(forest()).targets, ElementsAre(2, 3, 4, 5, 9, 5));
}

TEST_F(SharedPrefixes, AreLeftAloneIfTheyAreShortOrSaveLittle) {
  add_groups(1, 10, 2, 40);
  EXPECT_EQ(packed(forest({.least_rows = 10, .least_saving = 0.09})).tokens(), 90);
  for (const Sharing& sharing :
       {Sharing(), Sharing{.least_rows = 11}, Sharing{.least_rows = 1, .least_saving = 0.11}}) {
    EXPECT_FALSE(forest(sharing).shares());
    EXPECT_EQ(packed(forest(sharing)).tokens(), 100);
  }
}

TEST_F(SharedPrefixes, OfAllSamplesAreComputedOnceInEachMicroBatch) {
  add_groups(1, 300, 16, 50);
  EXPECT_THAT(rows_of_micro_batches(1, 1100), ElementsAre(1100));
  EXPECT_THAT(rows_of_micro_batches(1, 1024), ElementsAre(700, 700));
  EXPECT_THAT(rows_of_micro_batches(4, 2048), ElementsAre(500, 500, 500, 500));
  EXPECT_THAT(rows_of_micro_batches(1, 100), Each(350));
}

TEST_F(SharedPrefixes, KeepAGroupTogetherUnlessItIsTooLongOrARankWouldIdle) {
  add_groups(4, 200, 8, 60);
  EXPECT_THAT(rows_of_micro_batches(1, 1024), ElementsAre(680, 680, 680, 680));
  EXPECT_THAT(rows_of_micro_batches(2, 2048), ElementsAre(1360, 1360));
  EXPECT_THAT(rows_of_micro_batches(8, 2048), Each(440));
  EXPECT_THAT(rows_of_micro_batches(1, 500), ::testing::AllOf(::testing::SizeIs(8), Each(::testing::Le(500))));
}

TEST_F(SharedPrefixes, OfRandomPairsAreAllFoundAndFitTheirMicroBatches) {
  for (uint64_t trial = 0; trial < 200; ++trial) {
    auto choose = [random = RandomStream(trial), draws = uint64_t{0}](int count) mutable {
      return static_cast<int32_t>(random.bits(draws++) % count);
    };
    texts_.clear();
    const int64_t pairs = 1 + choose(20);
    while (std::ssize(texts_) < 2 * pairs) {
      Ids answer(1 + choose(12));
      for (int32_t& id : answer) id = choose(4) / 3;
      add({0}, answer);
    }
    const Forest all = forest({.least_rows = 1}, /*sequences=*/2);
    const int64_t tokens = 1 + choose(80);
    const std::vector<std::vector<Pass>> by_rank = partition(all, 1 + choose(4), {tokens, 1 + choose(3)});
    std::vector<int> given(pairs);
    for (const MicroBatch& micro_batch : by_rank | std::views::join | std::views::join) {
      ASSERT_EQ(all.rows(micro_batch), distinct_rows(micro_batch));
      ASSERT_TRUE(all.rows(micro_batch) <= tokens || micro_batch.size() == 1);
      for (const int64_t pair : micro_batch) ++given[pair];
    }
    ASSERT_THAT(given, Each(1));
  }
}

}  // namespace
}  // namespace shardtune::step

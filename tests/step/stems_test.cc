#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "step/partition.h"
#include "unit/owned_sequence.h"

namespace shardtune::step {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::UnorderedElementsAre;

class Stems : public ::testing::Test {
 protected:
  // Two prompts of five tokens in turn, each with three completions of two.
  Stems() {
    for (int32_t i = 0; i < 6; ++i)
      texts_.push_back(unit::OwnedSequence::of(std::vector{1, 2, 3, 4 + i % 2, 6}, std::vector{10 + i, 20 + i}));
    for (const unit::OwnedSequence& text : texts_) samples_.push_back({text.view()});
  }

  std::vector<MicroBatch> micro_batches(int ranks, int64_t tokens) const {
    std::vector<MicroBatch> all;
    for (const std::vector<Pass>& passes : partition_by_stem(samples_, ranks, {tokens})) {
      for (const Pass& pass : passes) all.insert(all.end(), pass.begin(), pass.end());
    }
    return all;
  }

  std::vector<unit::OwnedSequence> texts_;
  std::vector<unit::Sample> samples_;
};

TEST_F(Stems, HaveRowsOnlyInTheFirstOfTheirSequences) {
  unit::PackedBatch batch;
  batch.add(samples_[0][0]);
  batch.add_branch(samples_[2][0]);
  batch.add_branch(samples_[4][0]);
  batch.add(samples_[1][0]);
  EXPECT_THAT(batch.ids, ElementsAre(1, 2, 3, 4, 6, 10, 6, 12, 6, 14, 1, 2, 3, 5, 6, 11));
  EXPECT_THAT(batch.positions, ElementsAre(0, 1, 2, 3, 4, 5, 4, 5, 4, 5, 0, 1, 2, 3, 4, 5));
  EXPECT_THAT(batch.scored_rows, ElementsAre(4, 5, 6, 7, 8, 9, 14, 15));
  EXPECT_THAT(batch.targets, ElementsAre(10, 20, 12, 22, 14, 24, 11, 21));
  EXPECT_THAT(batch.stems, ElementsAre(FieldsAre(0, 0), FieldsAre(0, 4), FieldsAre(0, 4), FieldsAre(0, 0)));
}

TEST_F(Stems, KeepAGroupTogetherUnlessItIsTooLongOrARankWouldIdle) {
  EXPECT_THAT(micro_batches(1, 10), UnorderedElementsAre(ElementsAre(0, 2, 4), ElementsAre(1, 3, 5)));
  const auto in_halves = UnorderedElementsAre(ElementsAre(0, 2), ElementsAre(4), ElementsAre(1, 3), ElementsAre(5));
  EXPECT_THAT(micro_batches(1, 9), in_halves);
  EXPECT_THAT(micro_batches(4, 100), ::testing::Each(::testing::Not(::testing::IsEmpty())));
}

}  // namespace
}  // namespace shardtune::step

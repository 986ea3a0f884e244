#include "base/wrap.h"

#include <gtest/gtest.h>

#include <vector>

namespace shardtune {
namespace {

TEST(Wrap, KeepsEachClauseOnOneLine) {
  const std::string first = "train: " + std::string(60, 'a');
  EXPECT_EQ(wrap_clauses(first + "; cut 2 rows"), first + "; cut 2 rows");
  EXPECT_EQ(wrap_clauses(first + "; cut 2 long rows, of 9"), first + ";\n  cut 2 long rows, of 9");
  EXPECT_EQ(wrap_clauses(first + " (text, with a label)"), first + "\n  (text, with a label)");
  EXPECT_EQ(wrap_words(first + "; cut 2 long rows, of 9"), first + "; cut 2 long\n  rows, of 9");
}

TEST(Wrap, LeavesAWordThatFitsNowhere) {
  const std::string line = "saved " + std::string(90, 'a');
  EXPECT_EQ(wrap_clauses(line), line);
}

TEST(Wrap, BreaksACommandOnlyBetweenItsParts) {
  const std::string start = "run " + std::string(64, 'a');
  EXPECT_EQ(wrap_command(std::vector<std::string>{start, "--prompt 'a b'"}), start + " \\\n  --prompt 'a b'");
}

}  // namespace
}  // namespace shardtune

#include "quorum/membership.h"

#include "support/support.h"

namespace shardtune::quorum {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

constexpr Membership::Time kStart = Membership::Time() + 24h;

class Rules : public ::testing::Test {
 protected:
  void ask(std::string_view ids, Duration at = 0ms) {
    for (const char id : ids) ask({.id = {id}}, at);
  }

  void ask(const Member& member, Duration at = 0ms) {
    group.heard_from(member.id, kStart + at);
    group.join(member, kStart + at);
  }

  void beat(std::string_view ids, Duration at) {
    for (const char id : ids) group.heard_from({id}, kStart + at);
  }

  // As in "2:ab", or else the reason to wait.
  std::string next(Duration at = 0ms) {
    const std::optional<Quorum> quorum = group.advance(kStart + at);
    if (!quorum) return group.decide(kStart + at).reason;
    std::string text = std::to_string(quorum->id) + ":";
    for (const Member& member : quorum->members) text += member.id;
    return text;
  }

  Membership group{{.join_timeout = 60s, .heartbeat_timeout = 5s}};
};

TEST_F(Rules, AKilledMemberHoldsTheQuorumUpUntilItsHeartbeatIsOld) {
  ask("cab");
  EXPECT_EQ(next(), "1:abc");
  ask("ab", 1s);
  EXPECT_EQ(next(4999ms), "2 of 3 live replicas have asked; waiting up to 56.0s more for c");
  EXPECT_EQ(next(5s), "2:ab");
}

TEST_F(Rules, AStragglerIsLeftOutAfterTheJoinTimeoutButOnlyByAMajority) {
  ask("ab");
  beat("abcd", 61s);
  EXPECT_THAT(next(61s), HasSubstr("no majority"));
  ask("c", 61s);
  EXPECT_EQ(next(61s), "1:abc");
}

TEST_F(Rules, TheLastQuorumGoesOnAtOnceAndTakesNewcomersAlong) {
  ask("ab");
  EXPECT_EQ(next(), "1:ab");
  beat("vwxyz", 0s);
  ask("ab");
  EXPECT_EQ(next(), "1:ab");
  ask("abz");
  EXPECT_EQ(next(), "2:abz");
}

TEST_F(Rules, AFailedCommitRaisesTheIdAndAChangedStepDoesNot) {
  ask("a");
  EXPECT_EQ(next(), "1:a");
  ask({.id = "a", .address = "moved", .step = 9});
  EXPECT_EQ(next(), "1:a");
  ask({.id = "a", .commit_failures = 1});
  EXPECT_EQ(next(), "2:a");
}

TEST_F(Rules, ARequestCountsOnlyWhileItsSenderLives) {
  ask("a");
  ask("b", 6s);
  EXPECT_EQ(next(6s), "1:b");
  group.forget_the_dead(kStart + 70s);
  EXPECT_EQ(group.records().size(), 1);
}

TEST_F(Rules, OnlyTheFirstQuorumWaitsForTheStartersAndNotForEver) {
  group = Membership({.join_timeout = 2s, .start_replicas = 3});
  ask("ab");
  EXPECT_THAT(next(), HasSubstr("--start_replicas is 3"));
  EXPECT_EQ(next(2s), "1:ab");
  ask("a", 9s);
  EXPECT_EQ(next(9s), "2:a");
}

}  // namespace
}  // namespace shardtune::quorum

#include "launch/roll.h"

#include <array>
#include <deque>

#include "comm/admission.h"
#include "launch/life_locks.h"
#include "support/support.h"

namespace shardtune::launch {
namespace {

using HostState = Standing::State;
using Outcome = Decision::Kind;

// Hosts of two ranks, which have all started the first generation.
class Fleet {
 public:
  explicit Fleet(int count, int fewest = 1) : seat_{0, count, fewest} {
    std::vector<int> all;
    for (int index = 0; index < count; ++index) {
      standings_.emplace_back();
      reboot(all.emplace_back(index));
    }
    call(all);
  }

  Standing& operator[](int index) { return standings_[index]; }

  void reboot(int index) { standings_[index] = {.host = {index, "h", comm::random_token(), "", 1, 2}}; }

  void end_all(HostState state, const std::string& error = "") {
    for (Standing& one : standings_) {
      if (one.state != HostState::kRunning) continue;
      one.state = state;
      one.error = error;
    }
  }

  Decision look(const std::vector<int>& present, Attendance attendance = {.is_settled = true}) {
    for (const int index : present) attendance.present.push_back(&standings_[index]);
    seat_.index = present.front();
    return decide(attendance, seat_);
  }

  // Also starts the hosts of a new roll.
  Decision call(const std::vector<int>& present, const Attendance& attendance = {.is_settled = true}) {
    Decision decision = look(present, attendance);
    for (const int index : present) {
      Standing& one = standings_[index];
      if (decision.roll.generation <= one.last.generation || !decision.roll.has(one.host)) continue;
      one.last = decision.roll;
      one.state = HostState::kRunning;
    }
    return decision;
  }

 private:
  Seat seat_;
  std::deque<Standing> standings_;
};

TEST(Roll, TheFirstGenerationHasAllHostsWhateverTheFloor) {
  Fleet fleet(4);
  for (int index = 0; index < 4; ++index) fleet.reboot(index);
  const Decision decision = fleet.call({0, 1}, {.gone = {2, 3}, .is_settled = true});
  EXPECT_EQ(decision.kind, Outcome::kWait);
  EXPECT_TRUE(decision.text.starts_with("hosts 2-3; check")) << decision.text;
  EXPECT_EQ(fleet.call({0, 1, 2, 3}).roll.ranks(), 8);
}

TEST(Roll, ALostRankCostsOneRestartAndNoWait) {
  Fleet fleet(3);
  fleet.end_all(HostState::kLostPeer, "an echo");
  fleet[1].state = HostState::kLostOwnRank;
  fleet[1].error = "rank 3 died";
  fleet[1].host.ranks = 1;
  const Roll roll = fleet.call({0, 1, 2}, {.is_settled = false}).roll;
  EXPECT_EQ(roll.restarts, 1);
  EXPECT_EQ(roll.cause, "rank 3 died");
  EXPECT_EQ(roll.ranks(), 5);
  EXPECT_EQ(roll.first_rank_of(fleet[2].host), 3);
}

TEST(Roll, OnlyAHostThatMayBeAliveIsWaitedFor) {
  Fleet fleet(3);
  fleet.end_all(HostState::kLostPeer);
  EXPECT_EQ(fleet.look({1, 2}, {.is_settled = false}).kind, Outcome::kWait);
  EXPECT_EQ(fleet.look({1, 2}, {.is_settled = true}).kind, Outcome::kRun);
  EXPECT_EQ(fleet.look({1, 2}, {.gone = {0}, .is_settled = false}).kind, Outcome::kRun);
}

TEST(Roll, OfTwoHostsTheSecondGoesOnOnlyIfTheFirstIsGone) {
  Fleet fleet(2);
  fleet.end_all(HostState::kLostPeer);
  EXPECT_EQ(fleet.look({0}).kind, Outcome::kRun);
  EXPECT_TRUE(fleet.look({1}).text.starts_with("host 0, since too few hosts are here"));
  EXPECT_EQ(fleet.look({1}, {.gone = {0}}).kind, Outcome::kRun);
}

// Each host is on one side, on the other, or dead; and of a dead one's end either side, both or neither has proof.
TEST(Roll, TwoSidesNeverBothGoOnAndOneDoesIfBothKnowWhoIsDead) {
  constexpr int kFates = 6;
  for (int count = 2, cases = kFates * kFates; count <= 5; ++count, cases *= kFates) {
    Fleet fleet(count);
    fleet.end_all(HostState::kLostPeer);
    for (int fates = 0; fates < cases; ++fates) {
      std::array<std::vector<int>, 2> sides;
      std::array<std::set<int>, 2> gone;
      for (int index = 0, rest = fates; index < count; ++index, rest /= kFates) {
        const int fate = rest % kFates;
        if (fate < 2) sides[fate].push_back(index);
        if (fate == 2 || fate == 4) gone[0].insert(index);
        if (fate == 3 || fate == 4) gone[1].insert(index);
      }
      if (sides[0].empty() || sides[1].empty()) continue;
      int going_on = 0;
      for (const int side : {0, 1})
        going_on += fleet.look(sides[side], {.gone = gone[side], .is_settled = true}).kind == Outcome::kRun ? 1 : 0;
      const bool all_is_known =
          gone[0] == gone[1] && std::ssize(sides[0]) + std::ssize(sides[1]) + std::ssize(gone[0]) == count;
      ASSERT_LE(going_on, 1) << count << " hosts, case " << fates;
      ASSERT_GE(going_on, all_is_known ? 1 : 0) << count << " hosts, case " << fates;
    }
  }
}

TEST(Roll, NeitherAHostThatWasLeftBehindNorARebootedOneHasAVote) {
  Fleet fleet(5);
  fleet.end_all(HostState::kLostPeer);
  fleet.call({0, 1, 2});
  fleet.end_all(HostState::kLostPeer);
  EXPECT_EQ(fleet.look({2, 3, 4}).kind, Outcome::kWait);
  fleet.reboot(1);
  EXPECT_EQ(fleet.look({1, 2, 3, 4}).kind, Outcome::kWait);
}

TEST(Roll, AHostThatReturnsIsTakenInWithoutARestart) {
  for (const bool is_rebooted : {false, true}) {
    Fleet fleet(3);
    fleet.end_all(HostState::kLostPeer);
    fleet.call({1, 2});
    if (is_rebooted) fleet.reboot(0);
    EXPECT_EQ(fleet.call({1, 2}).kind, Outcome::kRun);
    EXPECT_EQ(fleet.call({0, 1, 2}).kind, Outcome::kRegroup);
    fleet.end_all(HostState::kReady);
    const Roll roll = fleet.call({0, 1, 2}).roll;
    EXPECT_EQ(roll.generation, 3);
    EXPECT_EQ(roll.restarts, 1);
    EXPECT_EQ(roll.cause, "host 0 (h) returned");
    EXPECT_EQ(roll.newcomers, std::set{0});
  }
}

TEST(Roll, AMemberThatHasNotHeardOfTheRollYetIsNoNewcomer) {
  Fleet fleet(2);
  fleet.end_all(HostState::kLostPeer);
  const Standing unaware = fleet[1];
  fleet.call({0, 1});
  fleet[1] = unaware;
  const Decision decision = fleet.look({0, 1});
  EXPECT_EQ(decision.kind, Outcome::kRun);
  EXPECT_EQ(decision.roll.generation, 2);
}

TEST(Roll, TooFewHostsWaitForAReplacement) {
  Fleet fleet(3, /*fewest=*/3);
  fleet.end_all(HostState::kLostPeer);
  EXPECT_EQ(fleet.call({0, 2}).text, "host 1, since --nnodes asks for at least 3 hosts");
  fleet.reboot(1);
  EXPECT_EQ(fleet.call({0, 1, 2}).roll.restarts, 1);
}

TEST(Roll, HostsThatWereRefusedWaitUnlessNoneIsMissing) {
  Fleet fleet(2);
  fleet.end_all(HostState::kLostPeer, "a loss");
  fleet.call({0});
  fleet.end_all(HostState::kRefused, "no room");
  EXPECT_EQ(fleet.look({0}).text, "host 1, since the run cannot go on with the rest: no room");
  const Roll retry = fleet.look({0}, {.may_retry = true}).roll;
  EXPECT_EQ(std::tuple(retry.generation, retry.restarts, retry.cause), std::tuple(3, 1, "a loss"));
  const Roll whole = fleet.call({0, 1}).roll;
  EXPECT_EQ(whole.ranks_before, 4);
  EXPECT_EQ(whole.cause, "a loss; then host 1 (h) returned");
  fleet.end_all(HostState::kRefused, "no room");
  EXPECT_EQ(fleet.look({0, 1}).kind, Outcome::kRefuse);
}

TEST(Roll, OnlyTheNewestGenerationEndsTheRun) {
  Fleet fleet(3);
  fleet.end_all(HostState::kLostPeer);
  fleet.call({0, 1});
  fleet[2].state = HostState::kFailed;
  EXPECT_EQ(fleet.look({0, 1, 2}).kind, Outcome::kRun);
  fleet.reboot(2);
  fleet[2].state = HostState::kMistaken;
  EXPECT_EQ(fleet.look({0, 1, 2}).kind, Outcome::kRun);
  fleet[1].state = HostState::kFinished;
  EXPECT_EQ(fleet.look({0, 1, 2}).kind, Outcome::kFinish);
}

TEST(Roll, ReadsBackWhatItWritesAndNothingElse) {
  Fleet fleet(2);
  fleet.end_all(HostState::kRefused, "no room");
  EXPECT_EQ(Standing::parse(fleet[1].to_text()).value_or(Standing()).to_text(), fleet[1].to_text());
  const std::string decision = fleet.look({0}).to_text();
  EXPECT_EQ(Decision::parse(decision).value_or(Decision()).to_text(), decision);
  EXPECT_FALSE(Standing::parse(decision));
  EXPECT_FALSE(Decision::parse("{"));
}

TEST(LifeLocks, AFreeLockIsProofOnlyToAHostThatSawItHeld) {
  const testing::ScratchFolder folder;
  Fleet fleet(3);
  const Roll& roll = fleet[0].last;
  LifeLocks first;
  LifeLocks sharing;
  LifeLocks apart;
  first.keep_up(folder.path() / "shared", fleet[0].host, roll);
  sharing.keep_up(folder.path() / "shared", fleet[1].host, roll);
  apart.keep_up(folder.path() / "own", fleet[2].host, roll);
  EXPECT_FALSE(sharing.is_gone(fleet[0].host));
  first = {};
  EXPECT_TRUE(sharing.is_gone(fleet[0].host));
  EXPECT_FALSE(sharing.is_gone(fleet[2].host));
  EXPECT_FALSE(apart.is_gone(fleet[0].host));
}

}  // namespace
}  // namespace shardtune::launch

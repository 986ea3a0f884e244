#include "quorum/plan.h"

#include <random>

#include "quorum/peer_server.h"
#include "quorum/share.h"
#include "support/support.h"

namespace shardtune::quorum {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

Plan plan_of(std::vector<MemberStatus> members) {
  for (size_t i = 0; i < members.size(); ++i) members[i].id = std::string(1, static_cast<char>('a' + i));
  return Plan::make(std::move(members), {.steps = 10});
}

MemberStatus at(int64_t step, const std::string& lineage = "x") { return {.state = State{step, lineage}}; }

TEST(Plan, TheFrontIsTheHighestStepThenTheMostHoldersThenTheLowestLineage) {
  EXPECT_THAT(plan_of({at(3), at(3), at(4, "z")}).healers, ElementsAre(0, 1));
  EXPECT_THAT(plan_of({at(3, "x"), at(3, "y"), at(3, "y")}).healers, ElementsAre(0));
  EXPECT_THAT(plan_of({at(3, "y"), at(3, "x")}).healers, ElementsAre(0));
  EXPECT_EQ(plan_of({at(10, "y"), at(10, "x")}).task, Plan::Task::kHeal);
  EXPECT_EQ(plan_of({at(10), at(10)}).task, Plan::Task::kFinish);
}

TEST(Plan, AHalfHealedReplicaPrefersItsCheckpointToAnOlderFront) {
  EXPECT_THAT(plan_of({at(3), {.saved_step = 4}}).reloaders, ElementsAre(1));
  EXPECT_THAT(plan_of({at(4), {.saved_step = 4}}).healers, ElementsAre(1));
  EXPECT_THAT(plan_of({{}, {}}).reloaders, ElementsAre(0, 1));
}

TEST(Plan, NewcomersNeverOutvoteAJobThatRuns) {
  MemberStatus established = at(3);
  established.established = true;
  established.settings = {{"seed", "0"}};
  MemberStatus other = at(9);
  other.settings = {{"seed", "1"}};
  const MemberStatus liar{.established = true, .foreign = "has another secret"};
  const Plan plan = plan_of({other, other, liar, liar, established});
  EXPECT_EQ(plan.front.step, 3);
  EXPECT_EQ(plan.refusals.size(), 4);
  EXPECT_THAT(plan.refusals.at("a"), HasSubstr("has seed 0, not 1"));
}

TEST(Plan, OfTwoJobsThatHaveTrainedTheElderIsKept) {
  const auto member = [](const char* seed, int64_t started_ms, bool established) {
    return MemberStatus{
        .settings = {{"seed", seed}}, .started_ms = started_ms, .established = established, .state = State()};
  };
  EXPECT_EQ(plan_of({member("1", 5, true), member("1", 6, true), member("0", 4, true)}).refusals.size(), 2);
  EXPECT_EQ(plan_of({member("1", 5, false), member("1", 6, false), member("0", 4, false)}).refusals.size(), 1);
}

TEST(Plan, SharesGoByRanksOrWeightsUnlessTheyDecideTheResult) {
  const auto member = [](const char* id, size_t ranks, int64_t weight) {
    return MemberStatus{
        .id = id, .peer_servers = std::vector<comm::Address>(ranks), .state = State(), .weight = weight};
  };
  const std::vector by_ranks = {member("a", 3, 0), member("b", 1, 0)};
  EXPECT_EQ(Plan::make(by_ranks, {.steps = 1}).share_of(1), (Share{1, {3, 1}}));
  EXPECT_EQ(Plan::make(by_ranks, {.steps = 1, .trains_apart = true}).share_of(1), (Share{1, {1, 1}}));
  EXPECT_EQ(Plan::make({member("a", 3, 20), member("b", 1, 70)}, {.steps = 1}).share_of(0), (Share{0, {20, 70}}));
}

TEST(MemberStatus, IsReadOnlyWithTheSameSecretIdAndVersion) {
  const Secret secret("s");
  const MemberStatus sent{
      .id = "a:1", .peer_servers = {{"::1", 7}}, .request_id = 5, .state = State{3, "x"}, .link = {"l", 2}};
  Member member = sent.as_member(secret);
  const auto read = [&](const Secret& with) { return MemberStatus::of(member, with).value_or(MemberStatus()); };
  EXPECT_EQ(read(secret).as_member(secret), member);
  EXPECT_THAT(read(Secret()).foreign, HasSubstr("SHARDTUNE_SECRET"));
  EXPECT_THAT(read(Secret()).peer_servers, IsEmpty());
  member.id = "b:1";
  EXPECT_THAT(read(secret).foreign, HasSubstr("SHARDTUNE_SECRET"));
  member.data = R"({"shardtune_protocol": 3, "started_ms": 0, "veteran": true})";
  EXPECT_THAT(read(secret).foreign, HasSubstr("version 3 of"));
  member.data = "{}";
  EXPECT_FALSE(MemberStatus::of(member, secret));
}

TEST(MemberStatus, ShowsItsSettingsOnlyToThoseWithTheSecret) {
  const Secret secret("s");
  const MemberStatus sent{
      .id = "a:1", .peer_servers = {{"::1", 7}}, .settings = {{"data.system", "The code is 1234."}}};
  const Member member = sent.as_member(secret);
  EXPECT_THAT(member.data, ::testing::Not(HasSubstr("The code")));
  EXPECT_EQ(MemberStatus::of(member, secret).value_or(MemberStatus()).settings, sent.settings);
  EXPECT_NE(Secret("guess").decrypt(secret.encrypt("The code")), "The code");
}

TEST(PeerServer, TakesNothingFromAStranger) {
  PeerServer peer_server({"127.0.0.1", 0}, "a:1", 1, Duration(1000), Secret("s"));
  const auto post = [&](const char* id, const char* secret) {
    const PeerClient remote(peer_server.address(), id, Secret(secret));
    return remote.send(wire::kPost, {.key = "port", .value = secret}, Duration(30'000), {}).receipt.has_value();
  };
  EXPECT_TRUE(post("a:1", "s"));
  EXPECT_FALSE(post("a:1", ""));
  EXPECT_FALSE(post("a:1", "guess"));
  EXPECT_FALSE(post("a:0", "s"));
  EXPECT_EQ(peer_server.take("port", {}), "s");
}

TEST(Share, EachSampleIsInExactlyOne) {
  const std::vector<int32_t> ids(100, 1);
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<unit::Sample> samples(random() % 20);
    for (size_t i = 0; i < samples.size(); ++i) {
      const std::span own = std::span(ids).subspan(i, 2 + random() % 50);
      samples[i] = {{own, own}};
    }
    std::vector<int64_t> weights(1 + random() % 8);
    for (int64_t& weight : weights) weight = int64_t{1} << (random() % 10);
    for (const auto partition : {&Share::balanced, &Share::in_turn}) {
      std::vector<int> times(samples.size());
      for (int index = 0; index < std::ssize(weights); ++index) {
        const std::vector<unit::Sample> own = (Share{index, weights}.*partition)(samples);
        EXPECT_TRUE(!own.empty() || samples.size() < weights.size());
        for (const unit::Sample& sample : own) ++times[sample[0].ids.data() - ids.data()];
      }
      EXPECT_THAT(times, ::testing::Each(1));
      EXPECT_THAT((Share().*partition)(samples), IsEmpty());
    }
  }
}

TEST(Share, IsInProportionToItsWeight) {
  const std::vector<int64_t> lengths(12, 7);
  EXPECT_THAT((Share{1, {5, 5, 5}}.choose(lengths)), ElementsAre(1, 4, 7, 10));
  EXPECT_EQ((Share{0, {1, 2, 3}}.choose(lengths).size()), 2);
  EXPECT_EQ((Share{2, {1, 2, 3}}.choose(lengths).size()), 6);
}

}  // namespace
}  // namespace shardtune::quorum

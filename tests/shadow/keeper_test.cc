#include <cmath>
#include <csignal>

#include "base/json.h"
#include "comm/rendezvous.h"
#include "shadow/keeper_process.h"
#include "shadow/survey.h"
#include "support/support.h"

namespace shardtune::shadow {
namespace {

constexpr int64_t kElements = 4096;
constexpr Range kAll{0, kElements};
constexpr Patience kPatience{std::chrono::minutes(1)};

std::vector<float> wave(float pace) {
  std::vector<float> values(kElements);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::abs(std::sin(pace * static_cast<float>(i)));
  return values;
}

// One tensor under AdamW, in memory or on disk.
class KeeperTest : public ::testing::TestWithParam<bool> {
 protected:
  Channel connect(uint64_t generation, int rank = 0) {
    Channel channel = Channel::dial(address_.name, kPatience);
    process_ = say_hello(channel, generation, rank).at("process");
    channel.ask(Request::kPrepare, {{"schema", schema_.text()},
                                    {"folder", describe_folder(GetParam() ? scratch_.path() : "")},
                                    {"may_move", true},
                                    {"is_alone", false},
                                    {"epoch", generation},
                                    {"run", "run"}});
    return channel;
  }

  static std::string claim(Channel& channel, const Commit& commit, Range range) {
    return channel.ask(Request::kClaim, {{"commit", describe(commit)}, {"ranges", describe(std::vector{range})}})
        .at("missing")
        .dump();
  }

  void write(Channel& channel, int vector, Range range) {
    channel.write(schema_.bytes_of({0, range}, vector).first,
                  std::as_bytes(std::span(vectors_[vector]).subspan(range.first, range.count)));
  }

  // A rank that has sent its state and its next gradient.
  Channel before_commit(int rank, Range range) {
    Channel channel = connect(1, rank);
    claim(channel, first_, range);
    for (int vector = 0; vector < 3; ++vector) write(channel, vector, range);
    channel.ask(Request::kSeeded, {});
    write(channel, 3, range);
    channel.ask(Request::kGradient, describe(second_.version));
    return channel;
  }

  void expect_own_bits(Channel& channel) {
    for (int vector = 0; vector < 3; ++vector) {
      std::vector<float> kept(kElements);
      channel.read(schema_.bytes_of({0, kAll}, vector).first, std::as_writable_bytes(std::span(kept)));
      EXPECT_EQ(kept, vectors_[vector]);
    }
  }

  Survey survey() {
    comm::Alone alone;
    return survey_keepers(address_, alone);
  }

  testing::ScratchFolder scratch_;
  KeeperProcess keeper_;
  KeeperAddress address_{keeper_.start()};
  pid_t process_ = 0;
  Schema schema_{{{kElements}}, {std::nullopt, std::nullopt}, /*portable=*/false};
  std::array<std::vector<float>, 4> vectors_ = {wave(1), wave(2), wave(3), wave(4)};
  Commit first_{{7, 1}};
  Commit second_{{8, 1}, optim::Update::of({.lr = 0.1, .weight_decay = 0.1}, 8, 0.05, 3), "line"};
};

TEST_P(KeeperTest, RollsARankForwardThatDiedBeforeItsCommit) {
  before_commit(0, {0, 1024}).ask(Request::kCommit, describe(second_));
  const Channel left_behind = before_commit(1, {1024, kElements - 1024});
  const Survey found = survey();
  EXPECT_EQ(found.recovery.value_or(Recovery()).commit.line, "line");
  EXPECT_EQ(found.kept_bytes, GetParam() ? 0 : schema_.bytes());

  const auto vector = [&](int index) { return ops::host_matrix(std::span(vectors_[index])); };
  ops::run_kernels_on_this_thread_only();
  second_.update.apply(*ops::make_tuned_kernels(), false, vector(3), std::array{vector(0), vector(1), vector(2)});
  Channel channel = connect(2);
  channel.ask(Request::kAdopt, {{"epoch", 2}, {"schema", schema_.text()}, {"commit", describe(second_)}});
  expect_own_bits(channel);
  EXPECT_EQ(claim(channel, second_, kAll), "[]");
}

TEST_P(KeeperTest, TakesNoStepThatNobodyCommittedAndCutsOffItsRanks) {
  Channel earlier = before_commit(0, kAll);
  EXPECT_EQ(survey().recovery.value_or(Recovery()).commit.version, first_.version);
  EXPECT_THROW(earlier.ask(Request::kCommit, describe(second_)), ChannelLost);
  Channel channel = connect(2);
  expect_own_bits(channel);
}

TEST_P(KeeperTest, AsksOnlyForWhatItLacksAndDropsWhatNobodyClaims) {
  before_commit(0, {0, 2048});
  Channel channel = connect(2);
  EXPECT_EQ(claim(channel, first_, {1024, 2048}), "[[2048,1024]]");
  channel.ask(Request::kTrim, {});
  const std::vector<Part> parts = inventory_from(channel.ask(Request::kSurvey, {})).parts;
  ASSERT_EQ(parts.size(), 1);
  EXPECT_EQ(describe(std::vector{parts[0].range}).dump(), "[[1024,1024]]");
  EXPECT_EQ(claim(channel, {{7, 9}}, kAll), "[[0,4096]]");
}

TEST_P(KeeperTest, MovesToDiskOrElseLosesNothing) {
  before_commit(0, kAll);
  comm::Alone alone;
  write_file_atomically(scratch_.path() / "file", "");
  EXPECT_EQ(move_shadows_to_disk(address_, scratch_.path() / "file", alone).empty(), GetParam());
  EXPECT_EQ(move_shadows_to_disk(address_, scratch_.path(), alone), "");
  EXPECT_EQ(survey().kept_bytes, 0);
  Channel channel = Channel::dial(address_.name, kPatience);
  say_hello(channel, 2, 0);
  expect_own_bits(channel);
}

TEST_P(KeeperTest, IsReplacedByAnEmptyOneIfItDies) {
  Channel channel = before_commit(0, kAll);
  kill(process_, SIGKILL);
  EXPECT_THROW(channel.ask(Request::kCommit, describe(second_)), ChannelLost);
  const Survey found = survey();
  EXPECT_TRUE(found.has_keepers);
  EXPECT_FALSE(found.has_history);
}

TEST_P(KeeperTest, AdmitsFromTheNetworkOnlyItsTokenAndItsGeneration) {
  Channel own = before_commit(0, kAll);
  const Json contact = own.ask(Request::kListen, {{"address", comm::kLoopback}});
  const comm::Address address{comm::kLoopback, contact.at("port")};
  EXPECT_THROW(Channel::dial(address, "another token", kPatience), ChannelLost);
  Channel outdated = Channel::dial(address, contact.at("token"), kPatience);
  EXPECT_THROW(say_hello(outdated, 9, 1), ChannelLost);
  Channel remote = Channel::dial(address, contact.at("token"), kPatience);
  say_hello(remote, 1, 1);
  expect_own_bits(remote);
  std::array<std::byte, 4> beyond{};
  EXPECT_THROW(remote.read(schema_.bytes(), beyond), ChannelLost);
}

INSTANTIATE_TEST_SUITE_P(OnDisk, KeeperTest, ::testing::Bool());

TEST(KeeperProcess, TurnsAwayWhatAnotherLauncherStarted) {
  const Pipe names;
  const ForkedProcess other_launcher({.name = "launcher"}, [&](const ForkedProcess&) {
    KeeperProcess keeper;
    names.write(keeper.start());
    pause();
  });
  ASSERT_TRUE(names.is_readable_within(kPatience.longest_silence));
  Channel channel = Channel::dial(names.read_available(), kPatience);
  EXPECT_THROW(say_hello(channel, 1, 0), ChannelLost);
}

}  // namespace
}  // namespace shardtune::shadow

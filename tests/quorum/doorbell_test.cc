#include "quorum/doorbell.h"

#include <future>

#include "support/support.h"

namespace shardtune::quorum {
namespace {

struct Doorbells : ::testing::Test {
  // Rings, and waits on another thread, which is still waiting when this returns.
  std::future<bool> ring_and_wait() {
    own.ring();
    std::future<bool> answered =
        std::async(std::launch::async, [this] { return theirs.await_answer_to(own, ended.get_token()); });
    EXPECT_EQ(answered.wait_for(std::chrono::milliseconds(60)), std::future_status::timeout);
    return answered;
  }

  Doorbell own;
  Doorbell theirs;
  std::stop_source ended;
};

TEST_F(Doorbells, EachRingNeedsItsOwnAnswer) {
  for (int i = 0; i < 2; ++i) {
    std::future<bool> answered = ring_and_wait();
    theirs.ring();
    EXPECT_TRUE(answered.get());
  }
}

TEST_F(Doorbells, APeerThatHasAnsweredMayGoOnOrLeave) {
  own.ring();
  theirs.ring();
  theirs.ring();
  theirs.disconnect();
  EXPECT_TRUE(theirs.await_answer_to(own, {}));
  own.ring();
  EXPECT_TRUE(theirs.await_answer_to(own, {}));
  own.ring();
  EXPECT_FALSE(theirs.await_answer_to(own, {}));
}

TEST_F(Doorbells, AWaitEndsWhenThePeerGivesUp) {
  std::future<bool> answered = ring_and_wait();
  theirs.disconnect();
  EXPECT_FALSE(answered.get());
}

TEST_F(Doorbells, AStopEndsTheWaitForAPeerThatIsSilent) {
  std::future<bool> answered = ring_and_wait();
  ended.request_stop();
  EXPECT_FALSE(answered.get());
}

}  // namespace
}  // namespace shardtune::quorum

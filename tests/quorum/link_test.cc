#include "quorum/link.h"

#include <array>
#include <list>

#include "support/support.h"

namespace shardtune::quorum {
namespace {

using ::testing::HasSubstr;

using Proof = std::array<char, 64>;
constexpr int kMembers = 3;
using Proofs = std::array<Proof, kMembers>;  // By place.

struct Meeting {
  Proofs heard{};
  std::string failure;
};

// One member is a real link. The others stand in for whoever got their connections: each shows its proof of `shown`,
// keeps the one that it gets, and hangs up once the link has judged them.
Meeting meet(int real, const Proofs& shown) {
  const ReplicaOptions options{
      .secret = Secret("s"), .timeout = Duration(60'000), .wants_to_stop = [] { return false; }};
  Plan plan;
  plan.link = {"team", kMembers};
  std::list<PeerServer> peer_servers;
  for (const char* id : {"a:1", "b:1", "c:1"}) {
    const PeerServer& peer_server =
        peer_servers.emplace_back(comm::Address{"127.0.0.1", 0}, id, 1, Duration(1000), options.secret);
    plan.members.push_back({.id = id, .peer_servers = {peer_server.address()}, .request_id = 1});
  }
  const auto peer_server_of = [&](int place) -> PeerServer& { return *std::next(peer_servers.begin(), place); };

  Meeting meeting;
  std::array<std::unique_ptr<comm::AbandonableGroup>, kMembers> groups;
  std::array<std::array<std::byte, 8>, kMembers> next_message{};
  const auto stand_in = [&](int own) {
    const auto post = [&](const std::string& key, const std::string& value) {
      for (const MemberStatus& member : plan.members) {
        const PeerClient peer_server(member.peer_servers.front(), member.id, options.secret);
        peer_server.send(wire::kPost, {.request_id = 1, .key = "team/" + key, .value = value}, std::nullopt, {});
      }
    };
    const auto read = [&](const std::string& key) { return peer_server_of(own).take("team/" + key, {}).value_or(""); };
    post(fmt::format("ready/{}", own), "");
    groups[own] = comm::connect_gloo({post, read}, "127.0.0.1", own, kMembers);
    const auto with_real = [&](const comm::Exchange& bytes) {
      groups[own]->exchange([&](int peer) { return peer == real ? bytes : comm::Exchange(); }).wait();
    };
    try {
      with_real({std::as_bytes(std::span(shown[own])), std::as_writable_bytes(std::span(meeting.heard[own]))});
      // The link either says more, or closes the connection.
      with_real({.receive = next_message[own]});
    } catch (const comm::PeerLost&) {
      return;
    }
    groups[own]->abandon("done");
  };
  std::vector<std::jthread> stand_ins;
  for (int place = 0; place < kMembers; ++place) {
    if (place != real) stand_ins.emplace_back(stand_in, place);
  }
  try {
    Link(plan, {.place = real}, peer_server_of(real), options).connect();
  } catch (const AttemptFailed& failure) {
    meeting.failure = failure.what();
  }
  stand_ins.clear();
  return meeting;
}

TEST(Link, AProofIsGoodOnlyForTheMemberThatItWasSentTo) {
  const Meeting with_a = meet(0, {});
  const Meeting with_b = meet(1, {});
  EXPECT_THAT(with_a.failure, HasSubstr("a stranger connected in the place of b"));

  EXPECT_THAT(meet(2, {with_a.heard[2], with_b.heard[2]}).failure, HasSubstr("lost the connection"));
  EXPECT_THAT(meet(2, {with_a.heard[1], with_b.heard[2]}).failure, HasSubstr("a stranger connected in the place of a"));
}

}  // namespace
}  // namespace shardtune::quorum

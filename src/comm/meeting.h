#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "comm/admission.h"
#include "comm/group.h"
#include "comm/rendezvous.h"
#include "comm/silence.h"

// Every rank connects to rank 0, which admits it and waits until all have come. So that rank 0 needs few descriptors,
// only its own section of the ranks and the first of each other section stay connected. The rest ask again and again.
namespace shardtune::comm {

// The most ranks that rank 0 admits at a time. Others wait in its listener's backlog.
inline constexpr int kMostVisitors = 128;

// With restarts, the master port is where the launchers meet instead.
inline constexpr const char* kRestartsOnSomeHosts = "only some hosts have --max-restarts; give every host the same";

std::string host_name();

// Where a rank listens.
struct Contact {
  static Contact parse(const std::string& text);
  std::string text() const;

  std::string host;  // If empty, the meeting fills in the address by which the rank reached it.
  uint16_t port = 0;
  uint16_t section_port = 0;  // For the rest of its section, if it is the first of one.
  bool is_chosen = false;     // The user named that interface, and the rank listens on no other.
};

// Who comes to a meeting.
struct Arrival {
  int rank = 0;
  int size = 1;
  // If set, what is wrong with its input. It comes only to say so, for itself and the `count` - 1 ranks after it.
  std::string refusal;
  int count = 1;
  Contact contact;
};

struct MeetingOptions {
  int first_of_section(int rank) const { return rank / section_ranks * section_ranks; }
  bool stays_connected(int rank) const { return rank < section_ranks || rank == first_of_section(rank); }

  Credentials credentials = Credentials::of_socket_owner();
  Duration patience = std::chrono::minutes(10);
  // Once the run has been refused, how long ranks that have not come yet may take to hear of it.
  Duration patience_after_refusal = std::chrono::minutes(1);

  // Is told of strangers, and after `notify_after` who is still awaited.
  std::function<void(const std::string&)> notify = [](const std::string& /*text*/) {};
  Duration notify_after = std::chrono::minutes(1);

  int section_ranks = 32;
};

// A rank's connections that outlast the meeting, and what it learnt there.
struct ControlLinks {
  std::map<int, std::unique_ptr<ControlConnection>> connections;  // By rank.
  std::map<int, std::string> hosts;                               // The names of those ranks' hosts, and its own.
  std::map<int, Contact> contacts;  // Its own, its neighbours' and that of the first rank of its section.
  std::string run_token;
};

// Returns when all have come. Throws InputError if any came with a refusal or this rank is not admitted, and PeerLost,
// which names the missing, when its patience ends. Rank 0 closes the rendezvous's listener.
ControlLinks meet(const Rendezvous& rendezvous, const Arrival& arrival, const MeetingOptions& options);

}  // namespace shardtune::comm

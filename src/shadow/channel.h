#pragma once

#include <sys/types.h>

#include <atomic>
#include <span>
#include <string>

#include "base/error.h"
#include "base/json_fwd.h"
#include "comm/address.h"
#include "comm/descriptor.h"
#include "comm/silence.h"
#include "shadow/schema.h"

// The connection between a rank and a keeper, and who may make one.
namespace shardtune::shadow {

// The other end has gone, is silent or has refused.
class ChannelLost : public RunError {
 public:
  using RunError::RunError;
};

// What a rank asks of a keeper. All but kWrite get a reply. The rank's *claim* is the elements that it answers for.
enum class Request : uint32_t {
  kHello,     // Comes first. Ends the connections of other generations, and any earlier one of this rank.
  kSurvey,    // For the Inventory.
  kToDisk,    // Moves what it has in memory to a folder.
  kEnd,       // The run is over, so no keeper takes this one's place.
  kAdopt,     // Begins an epoch, and keeps only the state of a commit, if one is given.
  kListen,    // At an address, for the ranks of other hosts.
  kPrepare,   // Makes room for a schema, unless it has that.
  kClaim,     // Brings the claim to a commit, and replies with what is missing,
  kSeeded,    // which has now been written.
  kTrim,      // Drops what no rank of this generation has claimed.
  kGradient,  // The claim's has been written whole.
  kCommit,    // The reply comes before the update.
  kWrite,     // These two move bytes, at a place that the schema gives.
  kRead,
};

struct Patience {
  comm::Duration longest_silence = comm::Duration::max();
  const std::atomic<bool>* is_cancelled = nullptr;  // Once this is set, nothing more is sent or awaited.
};

// One thread at a time uses it. All of its calls block, and throw ChannelLost.
class Channel {
 public:
  struct Header {
    Request request;
    Range range;  // For kWrite and kRead. Otherwise it counts the bytes of JSON that follow.
  };

  // To the keeper of this host, at an abstract Unix socket, if it is this user's.
  static Channel dial(const std::string& name, const Patience& patience);

  // To another host's. Both sides prove that they know its `token`.
  static Channel dial(const comm::Address& address, const std::string& token, const Patience& patience);
  static Channel admit(comm::Descriptor socket, const std::string& token);

  Channel(comm::Descriptor socket, const Patience& patience);
  int socket() const { return socket_.get(); }

  // The rank's side.
  Json ask(Request request, const Json& details);
  void write(int64_t place, std::span<const std::byte> bytes);
  void read(int64_t place, std::span<std::byte> bytes);

  // The keeper's. A reply with the key "error" makes `ask` throw.
  Header next_request();
  Json receive_json(int64_t bytes);
  void receive(std::span<std::byte> bytes);
  void reply(const Json& answer);
  void reply_with_bytes(std::span<const std::byte> bytes);

  // Shows that long work is no silence. It never blocks or throws, and may be called often.
  void pulse();

 private:
  void send(std::span<const std::byte> bytes);
  void await_reply();
  void check_cancelled() const;
  void note_silence(comm::Duration& silence) const;

  comm::Descriptor socket_;
  Patience patience_;
  std::chrono::steady_clock::time_point last_pulse_;
};

// Closed if another process has the name. Throws RunError.
comm::Descriptor listen_at_name(const std::string& name);

// The process at the other end of a Unix socket, if it is this user's, and otherwise 0.
pid_t own_process_at(int socket);

}  // namespace shardtune::shadow

#include "comm/meeting.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <list>
#include <set>
#include <sstream>
#include <thread>

#include "base/quantity.h"
#include "comm/address.h"
#include "comm/launcher_store.h"

namespace shardtune::comm {
namespace {

using Kind = Message::Kind;

constexpr Duration kTick{50};
// After this a connection that is not admitted is dropped, and a rank dials again.
constexpr Duration kHandshakeTimeout{10'000};
// Between a rank's attempts, for each rank of the run. Rank 0 then gets at most a thousand a second.
constexpr Duration kPausePerRank{1};
constexpr const char* kOtherVersion = "rank 0 is another version of shardtune; install the same one on every host";

// Splits at the first space, and leaves the second part empty if there is none.
std::pair<std::string, std::string> first_word_and_rest(const std::string& text) {
  const size_t space = text.find(' ');
  return {text.substr(0, space), space == std::string::npos ? "" : text.substr(space + 1)};
}

// The time that a meeting has taken, and may still take.
class Wait {
 public:
  Wait(const Rendezvous& rendezvous, const MeetingOptions& options)
      : options_(options), place_(Address{rendezvous.host, rendezvous.port}.text()), deadline_(options.patience) {}

  Duration now() { return clock_.read(); }
  bool is_over() { return now() >= deadline_; }
  void shorten_for_refusal() { deadline_ = std::min(deadline_, now() + options_.patience_after_refusal); }
  const std::string& place() const { return place_; }

  void pause(Duration length) {
    for (const Duration end = now() + length; now() < end;) std::this_thread::sleep_for(kTick);
  }

  void notify_if_due(const std::function<std::string()>& awaited) {
    if (now() < options_.notify_after || std::exchange(has_notified_, true)) return;
    const std::string left = format_duration(std::chrono::duration<double>(deadline_ - now()).count());
    options_.notify(fmt::format("waiting up to {} more for {} at {}", left, awaited(), place_));
  }

  std::string in_vain_for(std::string_view awaited) const {
    return fmt::format(
        "waited {} in vain for {} at {}; check that every host is up and was started with this address, and that the "
        "port is open",
        format_duration(std::chrono::duration<double>(deadline_).count()), awaited, place_);
  }

 private:
  const MeetingOptions& options_;
  std::string place_;
  AwakeClock clock_{kTick};
  Duration deadline_;
  bool has_notified_ = false;
};

// Rank 0's side.
class Server {
 public:
  Server(const Rendezvous& rendezvous, const Arrival& own, const MeetingOptions& options)
      : own_(own), options_(options), wait_(rendezvous, options), listening_(rendezvous) {
    if (rendezvous.served_by_launcher) listening_.port = 0;
    if (listening_.listener < 0) listening_.listen();
    links_.hosts[0] = host_name();
    links_.run_token = random_token();
    contacts_[0] = own.contact;
    if (contacts_[0].host.empty()) contacts_[0].host = kLoopback;
    if (!own.refusal.empty()) refuse(0, own.count, own.refusal);
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { close(listening_.listener); }

  uint16_t port() const { return listening_.port; }

  ControlLinks run() {
    await_all();
    // Those who were told to come again must fetch the start.
    is_complete_ = true;
    noted_.clear();
    await_all();
    for (const auto& [rank, connection] : links_.connections) connection->send(start_for(rank));
    links_.contacts = contacts_for(0);
    return std::move(links_);
  }

 private:
  struct Visitor {
    std::unique_ptr<ControlConnection> connection;
    Handshake handshake;
    Duration came_at;
    bool is_admitted = false;
  };

  void await_all() {
    while (!missing().empty() && !wait_.is_over()) {
      wait_.notify_if_due([&] { return name_ranks(missing()); });
      await_news();
      // A rank that leaves before the start may come again.
      std::erase_if(links_.connections,
                    [](const auto& seat) { return !seat.second->receive() && !seat.second->is_open(); });
      accept_visitors();
      visitors_.remove_if([&](Visitor& visitor) { return is_done_with(visitor); });
      if (!refusal_.empty()) pass_on_refusal();
    }
    if (!refusal_.empty()) throw InputError("{}", refusal_);
    if (!missing().empty()) give_up(wait_.in_vain_for(name_ranks(missing())));
  }

  [[noreturn]] void give_up(const std::string& loss) {
    send_to_all({.kind = Kind::kLoss, .text = loss});
    throw PeerLost("{}", loss);
  }

  std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 1; rank < own_.size; ++rank) {
      if (!links_.connections.contains(rank) && !noted_.contains(rank) && !know_of_refusal_.contains(rank))
        ranks.push_back(rank);
    }
    return ranks;
  }

  std::map<int, Contact> contacts_for(int rank) const {
    std::set<int> ranks = neighbours_of(rank, own_.size);
    ranks.insert({rank, options_.first_of_section(rank)});
    std::map<int, Contact> contacts;
    for (const int known : ranks) {
      Contact& contact = contacts[known] = contacts_.at(known);
      // Many hosts resolve their own name to loopback. The other hosts know an address of it that they can reach.
      if (!contact.is_chosen && is_loopback(contact.host) && !first_host_address_.empty())
        contact.host = first_host_address_;
    }
    return contacts;
  }

  Message start_for(int rank) const {
    Message start{.kind = Kind::kStart, .key = fmt::format("{} {}", links_.hosts.at(0), links_.run_token)};
    for (const auto& [known, contact] : contacts_for(rank)) start.text += fmt::format("{} {}\n", known, contact.text());
    return start;
  }

  void await_news() const {
    std::vector<pollfd> requests = {{.fd = has_room() ? listening_.listener : -1, .events = POLLIN}};
    for (const Visitor& visitor : visitors_) requests.push_back(visitor.connection->poll_request());
    poll(requests.data(), requests.size(), kTick.count());
  }

  // Strangers must not use up the descriptors.
  bool has_room() const { return std::ssize(visitors_) < std::min(own_.size, kMostVisitors) + kMostStrangers; }

  void accept_visitors() {
    while (has_room()) {
      const int socket = accept4(listening_.listener, nullptr, nullptr, SOCK_CLOEXEC);
      if (socket < 0) return;
      visitors_.push_back({std::make_unique<ControlConnection>(socket),
                           {options_.credentials, socket, std::to_string(port())},
                           wait_.now()});
      visitors_.back().connection->send(visitors_.back().handshake.challenge());
    }
  }

  bool is_done_with(Visitor& visitor) {
    ControlConnection& connection = *visitor.connection;
    while (const std::optional<Message> message = connection.receive()) {
      if (visitor.is_admitted) {
        seat(std::move(visitor.connection), *message);
        return true;
      }
      const Message reply = visitor.handshake.reply_to(*message);
      visitor.is_admitted = reply.kind == Kind::kWelcome;
      if (!visitor.is_admitted) note_turned_away(connection, options_.credentials.mismatch);
      connection.send(reply);
      if (!visitor.is_admitted) return true;
    }
    return !connection.is_open() || wait_.now() > visitor.came_at + kHandshakeTimeout;
  }

  void seat(std::unique_ptr<ControlConnection> connection, const Message& arrival) {
    if (arrival.kind == Kind::kRollCall) {
      note_turned_away(*connection, kRestartsOnSomeHosts);
      return connection->send({.kind = Kind::kRefusal, .text = kRestartsOnSomeHosts});
    }
    if (arrival.size != own_.size || arrival.rank < 1 || arrival.rank + arrival.count > own_.size) {
      // It may be of another job, so this one waits on.
      const std::string cause = fmt::format(
          "rank 0 was started for {} ranks, and rank {} for {}; give every host the same --nproc and --nnodes, and "
          "each job its own --master-port",
          own_.size, arrival.rank, arrival.size);
      note_turned_away(*connection, cause);
      return connection->send({.kind = Kind::kRefusal, .text = cause});
    }
    const int rank = arrival.rank;
    const auto [host, contact] = first_word_and_rest(arrival.key);
    if (!arrival.text.empty()) refuse(rank, arrival.count, arrival.text);
    if (contact.empty()) refuse(rank, arrival.count, kOtherVersion);
    if (const std::string address = ends_of(connection->socket()).local; !is_loopback(address))
      first_host_address_ = address;
    if (refusal_.empty() && !record(rank, arrival.key)) return connection->send(double_of(rank));

    if (refusal_.empty() && !options_.stays_connected(rank)) {
      noted_.insert(rank);
      return connection->send(is_complete_ ? start_for(rank) : Message{.kind = Kind::kComeAgain});
    }
    std::unique_ptr<ControlConnection>& place = links_.connections[rank];
    if (place && refusal_.empty()) place->send(double_of(rank));
    place = std::move(connection);
    links_.hosts[rank] = host;
  }

  // Of two processes that come as one rank the newer stays, since the older may be left over from before a restart.
  // False for the older.
  bool record(int rank, const std::string& host_and_contact) {
    std::vector<std::string>& comers = comers_[rank];
    if (const auto known = std::ranges::find(comers, host_and_contact); known != comers.end())
      return known + 1 == comers.end();
    if (is_complete_) give_up(fmt::format("rank {} was started again just as the ranks had met", rank));
    comers.push_back(host_and_contact);
    contacts_[rank] = Contact::parse(first_word_and_rest(host_and_contact).second);
    return true;
  }

  Message double_of(int rank) const {
    return {.kind = Kind::kRefusal,
            .text = fmt::format("a process on {} has also come as rank {}; give each host its own --node-rank",
                                first_word_and_rest(comers_.at(rank).back()).first, rank)};
  }

  void refuse(int first, int count, const std::string& cause) {
    for (int rank = first; rank < first + count; ++rank) know_of_refusal_.insert(rank);
    if (!refusal_.empty()) return;
    refusal_ = fmt::format("rank {}: {}", first, cause);
    noted_.clear();
    wait_.shorten_for_refusal();
  }

  void pass_on_refusal() {
    send_to_all({.kind = Kind::kRefusal, .text = refusal_});
    for (const auto& [rank, connection] : links_.connections) know_of_refusal_.insert(rank);
    links_.connections.clear();
  }

  void note_turned_away(const ControlConnection& connection, const std::string& cause) {
    const std::string note =
        fmt::format("warning: turned away a process at {}: {}", ends_of(connection.socket()).remote, cause);
    if (notes_.insert(note).second) options_.notify(note);
  }

  void send_to_all(const Message& message) {
    for (const auto& [rank, connection] : links_.connections) connection->send(message);
  }

  const Arrival& own_;
  const MeetingOptions& options_;
  Wait wait_;
  Rendezvous listening_;
  std::list<Visitor> visitors_;
  ControlLinks links_;
  std::map<int, std::vector<std::string>> comers_;  // The host and contact of each process that came as that rank.
  std::map<int, Contact> contacts_;
  std::set<int> noted_;             // Ranks that have had their answer and do not stay connected.
  std::string first_host_address_;  // Of rank 0, as another host reached it. Empty if none did.
  bool is_complete_ = false;
  std::string refusal_;
  std::set<int> know_of_refusal_;
  std::set<std::string> notes_;
};

// Any other rank's side.
class Client {
 public:
  Client(const Rendezvous& rendezvous, const Arrival& own, const MeetingOptions& options)
      : rendezvous_(rendezvous), own_(own), options_(options), wait_(rendezvous, options) {
    if (!own.refusal.empty()) wait_.shorten_for_refusal();
  }

  ControlLinks run() {
    for (uint16_t port = 0; !wait_.is_over(); wait_.pause(std::max(kTick, own_.size * kPausePerRank))) {
      wait_.notify_if_due([&] { return awaited(); });
      if (!std::exchange(is_admitted_, false)) port = find_port();
      if (std::optional<ControlLinks> links = attempt(port)) return *std::move(links);
    }
    throw PeerLost("{}", wait_.in_vain_for(awaited()));
  }

 private:
  std::string awaited() const { return is_admitted_ ? "the other ranks to join rank 0" : "rank 0"; }

  uint16_t find_port() {
    if (!rendezvous_.served_by_launcher) return rendezvous_.port;
    // The launcher's store has no more descriptors than rank 0.
    if (!options_.stays_connected(own_.rank)) return follow_published_port(rendezvous_)();
    if (!published_port_) published_port_ = follow_published_port(rendezvous_);
    return published_port_();
  }

  // Empty if rank 0 is not there, leaves or says to come again.
  std::optional<ControlLinks> attempt(uint16_t port) {
    const int socket = port == 0 ? -1 : dial(rendezvous_.single_host ? kLoopback : rendezvous_.host, port);
    if (socket < 0) return std::nullopt;
    auto connection = std::make_unique<ControlConnection>(socket);
    if (!gain_admission(*connection, port)) return std::nullopt;
    is_admitted_ = true;
    if (contact_.host.empty()) contact_.host = ends_of(socket).local;
    const std::string whereabouts = fmt::format("{} {}", host_name(), contact_.text());
    connection->send({Kind::kArrival, own_.rank, own_.count, own_.size, whereabouts, own_.refusal});

    const std::optional<Message> outcome = await_message(*connection, Duration::max());
    if (!outcome || outcome->kind == Kind::kComeAgain) return std::nullopt;
    if (outcome->kind == Kind::kRefusal) throw InputError("{}", outcome->text);
    if (outcome->kind != Kind::kStart) throw PeerLost("{}", outcome->text);
    const auto [first_host, token] = first_word_and_rest(outcome->key);
    if (token.empty()) throw InputError("{}", kOtherVersion);
    ControlLinks links{.hosts = {{own_.rank, host_name()}}, .run_token = token};
    std::istringstream lines(outcome->text);
    for (std::string line; std::getline(lines, line);) {
      const auto [rank, contact] = first_word_and_rest(line);
      links.contacts[std::stoi(rank)] = Contact::parse(contact);
    }
    if (!options_.stays_connected(own_.rank)) return links;
    links.hosts[0] = first_host;
    links.connections[0] = std::move(connection);
    return links;
  }

  bool gain_admission(ControlConnection& connection, uint16_t port) {
    const Duration deadline = wait_.now() + kHandshakeTimeout;
    Handshake handshake(options_.credentials, connection.socket(), std::to_string(port));
    const std::optional<Message> challenge = await_message(connection, deadline);
    if (!challenge) return false;
    connection.send(handshake.answer(*challenge));
    const std::optional<Message> reply = await_message(connection, deadline);
    if (reply && !handshake.is_welcome(*reply))
      throw InputError("cannot join rank 0 at {}: {}", wait_.place(), options_.credentials.mismatch);
    return reply.has_value();
  }

  std::optional<Message> await_message(ControlConnection& connection, Duration deadline) {
    while (connection.is_open() && !wait_.is_over() && wait_.now() < deadline) {
      wait_.notify_if_due([&] { return awaited(); });
      pollfd request = connection.poll_request();
      poll(&request, 1, kTick.count());
      if (std::optional<Message> message = connection.receive()) return message;
    }
    return std::nullopt;
  }

  const Rendezvous& rendezvous_;
  const Arrival& own_;
  const MeetingOptions& options_;
  Wait wait_;
  Contact contact_ = own_.contact;
  std::function<uint16_t()> published_port_;
  bool is_admitted_ = false;
};

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

Contact Contact::parse(const std::string& text) {
  Contact contact;
  std::istringstream(text) >> contact.port >> contact.section_port >> contact.host >> contact.is_chosen;
  return contact;
}

std::string Contact::text() const { return fmt::format("{} {} {} {:d}", port, section_port, host, is_chosen); }

ControlLinks meet(const Rendezvous& rendezvous, const Arrival& arrival, const MeetingOptions& options) {
  if (arrival.rank != 0) return Client(rendezvous, arrival, options).run();
  Server server(rendezvous, arrival, options);
  if (rendezvous.served_by_launcher) publish_port(rendezvous, server.port());
  ControlLinks links = server.run();
  // The store outlasts a restart, and by then the port may be anyone's.
  if (rendezvous.served_by_launcher) publish_port(rendezvous, 0);
  return links;
}

}  // namespace shardtune::comm

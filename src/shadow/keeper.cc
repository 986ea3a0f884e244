#include "shadow/keeper.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <condition_variable>
#include <list>
#include <semaphore>
#include <thread>

#include "base/json.h"
#include "comm/admission.h"
#include "comm/rendezvous.h"
#include "shadow/channel.h"
#include "shadow/holdings.h"

namespace shardtune::shadow {
namespace {

constexpr comm::Duration kBetweenPulses{100};

comm::Descriptor next_caller(int listener) {
  while (true) {
    pollfd request{.fd = listener, .events = POLLIN};
    poll(&request, 1, -1);
    comm::Descriptor caller(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    if (caller.is_open()) return caller;
    std::this_thread::sleep_for(kBetweenPulses);  // Descriptors may have run out.
  }
}

fs::path folder_in(const Json& details) {
  const std::vector<uint8_t> name = details.at("folder");
  return std::string(name.begin(), name.end());
}

// One rank's connection.
struct Session {
  Channel channel;
  bool is_local = false;
  std::optional<uint64_t> generation;  // From its hello on, like the next.
  int rank = 0;
  std::shared_ptr<Holdings> holdings;  // From its claim on, like the rest.
  std::vector<Range> claim;
  std::vector<Range> missing;
  Version version;
};

// It is never destroyed, so its threads need no joining.
class Keeper {
 public:
  [[noreturn]] void serve_own_host(int listener, const Process& launcher) {
    while (true) {
      comm::Descriptor caller = next_caller(listener);
      if (!launcher.is_or_started(own_process_at(caller.get()))) continue;
      std::thread([this, own = std::move(caller)]() mutable { serve({{std::move(own), {}}, true}); }).detach();
    }
  }

 private:
  [[noreturn]] void serve_other_hosts(int listener) {
    while (true) {
      unproved_.acquire();
      std::thread([this, caller = next_caller(listener)]() mutable {
        if (std::optional<Channel> channel = admit(std::move(caller))) serve({*std::move(channel)});
      }).detach();
    }
  }

  std::optional<Channel> admit(comm::Descriptor caller) {
    std::optional<Channel> channel;
    try {
      channel = Channel::admit(std::move(caller), token_);
    } catch (const ChannelLost&) {
      channel.reset();
    }
    unproved_.release();
    return channel;
  }

  void serve(Session session) {
    try {
      while (true) answer_next(session);
    } catch (const std::exception&) {
      const std::scoped_lock lock(mutex_);
      sessions_.remove(&session);
      session_ended_.notify_all();
    }
  }

  void answer_next(Session& session) {
    Channel& channel = session.channel;
    const auto [request, range] = channel.next_request();
    if (session.generation.has_value() == (request == Request::kHello)) throw ChannelLost("one hello must come first");
    if (request == Request::kRead) return channel.reply_with_bytes(holdings()->bytes(range));
    if (request == Request::kWrite) return channel.receive(claimed(session).bytes(range));
    const Json details = channel.receive_json(range.count);
    if (request == Request::kEnd) end(session);
    if (request == Request::kCommit) return commit(session, commit_from(details));
    try {
      channel.reply(answer(session, request, details));
    } catch (const std::exception& error) {
      channel.reply({{"error", error.what()}});
      throw;
    }
  }

  Json answer(Session& session, Request request, const Json& details) {
    switch (request) {
      case Request::kHello:
        return greet(session, details.at("generation"), details.at("rank"));
      case Request::kSurvey:
        return describe(inventory());
      case Request::kListen:
        return {{"port", port_at(details.at("address"))}, {"token", token_}};
      case Request::kClaim:
        return {{"missing", describe(claim(session, commit_from(details.at("commit")), details.at("ranges")))}};
      case Request::kToDisk:
        holdings()->move_to_disk(folder_in(details), [&] { session.channel.pulse(); });
        break;
      case Request::kAdopt:
        adopt(session, details);
        break;
      case Request::kPrepare:
        prepare(details);
        break;
      case Request::kSeeded:
        for (const Range& range : std::exchange(session.missing, {})) claimed(session).hold(range, session.version);
        break;
      case Request::kTrim:
        trim();
        break;
      case Request::kGradient:
        for (const Range& range : session.claim) claimed(session).set_gradient(range, version_from(details));
        break;
      default:
        throw ChannelLost("an unknown request");
    }
    return Json::object();
  }

  // Whatever the ranks before had begun is finished or dropped when this returns.
  Json greet(Session& session, uint64_t generation, int rank) {
    std::unique_lock lock(mutex_);
    if (generation != generation_ && !session.is_local) throw RunError("it has gone on with other ranks");
    if (std::exchange(generation_, generation) != generation) claims_.clear();
    const auto is_superseded = [&](const Session* other) {
      return other->generation != generation || other->rank == rank;
    };
    while (std::ranges::any_of(sessions_, is_superseded)) {
      if (generation_ != generation) throw RunError("it has gone on with other ranks");
      for (const Session* other : sessions_) {
        if (is_superseded(other)) shutdown(other->channel.socket(), SHUT_RDWR);
      }
      session_ended_.wait_for(lock, kBetweenPulses);
      session.channel.pulse();
    }
    session.generation = generation;
    session.rank = rank;
    sessions_.push_back(&session);
    return {{"keeper", name_},
            {"process", getpid()},
            {"epoch", epoch_},
            {"bytes", holdings_ ? holdings_->bytes_in_memory() : 0}};
  }

  // The memory goes before the reply, since the launcher's next run may need it.
  [[noreturn]] void end(Session& session) {
    const std::scoped_lock lock(mutex_);
    holdings_.reset();
    session.channel.reply(Json::object());
    _exit(0);
  }

  Inventory inventory() {
    const std::scoped_lock lock(mutex_);
    if (!holdings_) return {name_, epoch_, run_, 0, commit_};
    return {name_, epoch_, run_, holdings_->schema().all().count, commit_, holdings_->parts()};
  }

  uint16_t port_at(const std::string& address) {
    const std::scoped_lock lock(mutex_);
    if (!ports_.contains(address)) {
      uint16_t port = 0;
      std::thread([this, listener = comm::listen_only_at(address, port)] { serve_other_hosts(listener); }).detach();
      ports_[address] = port;
    }
    return ports_[address];
  }

  void adopt(Session& session, const Json& details) {
    std::unique_lock lock(mutex_);
    epoch_ = details.at("epoch");
    commit_ = details.contains("commit") ? std::optional(commit_from(details.at("commit"))) : std::nullopt;
    if (!commit_ || (holdings_ && holdings_->schema().text() != details.at("schema").get<std::string>()))
      holdings_.reset();
    if (!commit_ || !holdings_) return;
    const Commit adopted = *commit_;
    const std::shared_ptr<Holdings> held = holdings_;
    lock.unlock();
    held->bring_to(adopted, held->schema().all(), [&] { session.channel.pulse(); });
    held->set_gradient(held->schema().all(), std::nullopt);
  }

  void prepare(const Json& details) {
    const std::scoped_lock lock(mutex_);
    const std::string schema = details.at("schema");
    const fs::path folder = folder_in(details);
    const bool moves = holdings_ && holdings_->is_on_disk() == folder.empty() && details.at("may_move").get<bool>();
    if (!holdings_ || holdings_->schema().text() != schema || moves) {
      holdings_.reset();
      holdings_ = std::make_shared<Holdings>(Schema::parse(schema), folder);
    }
    holdings_->expect_all_parts(details.at("is_alone"));
    epoch_ = std::max<int64_t>(epoch_, details.at("epoch"));
    run_ = details.at("run");
  }

  std::vector<Range> claim(Session& session, const Commit& current, const Json& ranges) {
    session.holdings = holdings();
    session.claim = ranges_from(ranges);
    session.version = current.version;
    {
      const std::scoped_lock lock(mutex_);
      claims_.insert(claims_.end(), session.claim.begin(), session.claim.end());
    }
    record(current);
    session.missing = bring_claim_to(session, current);
    for (const Range& range : session.missing) session.holdings->reserve(range);
    return session.missing;
  }

  void commit(Session& session, const Commit& step) {
    record(step);
    session.channel.reply(Json::object());
    bring_claim_to(session, step);
  }

  void record(const Commit& step) {
    const std::scoped_lock lock(mutex_);
    if (!commit_ || commit_->version.step < step.version.step) commit_ = step;
  }

  static std::vector<Range> bring_claim_to(Session& session, const Commit& step) {
    std::vector<Range> missing;
    for (const Range& range : session.claim)
      std::ranges::copy(claimed(session).bring_to(step, range, [&] { session.channel.pulse(); }),
                        std::back_inserter(missing));
    return missing;
  }

  void trim() {
    const std::shared_ptr<Holdings> held = holdings();
    const std::scoped_lock lock(mutex_);
    for (const Range& range : gaps_in(held->schema().all(), claims_)) held->drop(range);
  }

  std::shared_ptr<Holdings> holdings() {
    const std::scoped_lock lock(mutex_);
    if (!holdings_) throw RunError("it has no room for the shadows");
    return holdings_;
  }

  static Holdings& claimed(const Session& session) {
    if (!session.holdings) throw ChannelLost("a claim must come first");
    return *session.holdings;
  }

  const std::string name_ = comm::random_token();
  const std::string token_ = comm::random_token();
  std::counting_semaphore<comm::kMostStrangers> unproved_{comm::kMostStrangers};

  std::mutex mutex_;
  std::condition_variable session_ended_;
  std::list<const Session*> sessions_;  // That have said hello.
  uint64_t generation_ = 0;
  std::vector<Range> claims_;              // Of that generation.
  std::map<std::string, uint16_t> ports_;  // By address.
  int64_t epoch_ = 0;
  std::string run_;
  std::optional<Commit> commit_;
  std::shared_ptr<Holdings> holdings_;
};

}  // namespace

void keep_shadows(int listener, const Process& launcher) {
  static Keeper keeper;
  keeper.serve_own_host(listener, launcher);
}

}  // namespace shardtune::shadow

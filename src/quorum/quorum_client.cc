#include "quorum/quorum_client.h"

#include <algorithm>
#include <random>

#include "base/log.h"
#include "base/torch_library.h"
#include "quorum/pause.h"
#include "quorum/roll_call.h"

namespace shardtune::quorum {
namespace {

constexpr Duration kBetweenRequests{50};
// A replica that lives answers a ping much sooner.
constexpr Duration kPingLimit{200};

MemberStatus new_identity(comm::Group& ranks, const ReplicaOptions& options) {
  std::random_device random;
  const auto now = std::chrono::duration_cast<Duration>(std::chrono::system_clock::now().time_since_epoch());
  return {.id = ranks.broadcast(fmt::format("{}:{:08x}{:04x}", options.name, random(), random() & 0xffff)),
          .settings = options.settings,
          .map = options.map.digest(),
          .started_ms = now.count()};
}

bool contains(const std::vector<int>& places, int place) { return std::ranges::count(places, place) > 0; }

}  // namespace

QuorumClient::QuorumClient(comm::Group& ranks, const ReplicaOptions& options)
    : options_(options),
      rank_(ranks.rank()),
      identity_(new_identity(ranks, options)),
      // Well within the timeout, so that the lighthouse has dropped a frozen replica by the time that its peers do.
      peer_server_({comm::own_address_beside(options.lighthouse), rank_ == 0 ? options.port : 0}, identity_.id,
                   rank_ == 0 ? ranks.size() : 1, std::min(options.timeout / 2, Duration(1000)), options.secret) {
  torch_library::load();  // For Gloo, now that no peer waits for it.
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const std::string address = ranks.broadcast(peer_server_.address().text(), rank);
    identity_.peer_servers.push_back(comm::Address::parse(address).value_or(comm::Address()));
    if (rank_ == 0 && rank > 0) other_ranks_.emplace_back(identity_.peer_servers.back(), identity_.id, options.secret);
  }
  roll_call_ = start_roll_call(ranks, peer_server_, identity_, options);
  if (rank_ == 0) lighthouse_.emplace(options, identity_.id, [this] { return !peer_server_.silent_rank(); });
}

QuorumClient::~QuorumClient() {
  lighthouse_.reset();
  if (link_) link_->close();
}

Round QuorumClient::meet(MemberStatus status, const std::stop_token& stop) {
  const std::string key = fmt::format("quorum/{}", ++rounds_);
  const std::string quorum =
      rank_ == 0 ? find_quorum(std::move(status), stop) : peer_server_.take(key, stop).value_or("");
  for (const PeerClient& rank : other_ranks_) {
    const wire::Note note{.request_id = request_id_, .key = key, .value = quorum};
    while (!rank.send(wire::kPost, note, std::nullopt, stop).receipt && pause_for(kBetweenRequests, stop)) continue;
  }
  std::optional<Plan> plan = plan_for(quorum);
  if (!plan || stop.stop_requested()) throw AttemptFailed("this replica has left");

  Round round{*std::move(plan)};
  round.own = round.plan.place_of(identity_.id);
  if (round.own < 0 || round.plan.task == Plan::Task::kWait || round.plan.task == Plan::Task::kFinish) return round;
  peer_server_.forget_before(round.plan.members[round.own].request_id);
  round.link = link_for(round.plan, round.own);
  const std::stop_callback leave(stop, [&] { round.link->break_off("this replica has left"); });
  try {
    round.link->connect();
  } catch (const AttemptFailed& failure) {
    // It may have broken before this quorum, and so have given up only the previous request.
    give_up(round, failure.what());
  }
  return round;
}

void QuorumClient::give_up(const Round& round, const std::string& reason) {
  round.link->break_off(reason);
  peer_server_.give_up(round.plan.members[round.own].request_id);
}

std::string QuorumClient::find_quorum(MemberStatus status, const std::stop_token& stop) {
  Clock::time_point patient_until = Clock::time_point::max();
  do {
    // A request counts as a heartbeat.
    if (peer_server_.silent_rank()) continue;
    status.request_id = ++request_id_;
    status.link = link_ && link_->is_whole() ? link_->team() : Team();
    const std::string quorum = ask_lighthouse(status, stop);
    if (const std::optional<Plan> plan = plan_for(quorum)) {
      const std::string objection = objection_to(*plan, patient_until, stop);
      if (objection.empty()) return quorum;
      object(objection);
    }
    // The others may have been given a quorum with this request in it.
    peer_server_.give_up(request_id_);
  } while (pause_for(kBetweenRequests, stop));
  return "";
}

std::string QuorumClient::ask_lighthouse(const MemberStatus& status, const std::stop_token& stop) {
  try {
    return lighthouse_ ? lighthouse_->ask(status.as_member(options_.secret), stop).value_or("") : "";
  } catch (const InputError& refusal) {
    if (!status.established) throw;
    // Another server has taken the lighthouse's place. That may be put right, and there are steps to save if it is not.
    object(refusal.what());
    return "";
  }
}

void QuorumClient::object(const std::string& objection) {
  const std::scoped_lock lock(mutex_);
  objection_ = objection;
  objected_at_ = Clock::now();
}

std::optional<Plan> QuorumClient::plan_for(const std::string& quorum) {
  std::vector<MemberStatus> statuses;
  for (const Member& member : wire::decode_quorum(quorum).value_or(Quorum()).members) {
    std::optional<MemberStatus> status = MemberStatus::of(member, options_.secret);
    if (!status && !std::exchange(has_warned_of_strangers_, true))
      log::warn("the quorum has a member that is no shardtune replica, and is ignored: {:?}", member.id);
    if (status) statuses.push_back(*std::move(status));
  }
  if (std::ranges::find(statuses, identity_.id, &MemberStatus::id) == statuses.end()) return std::nullopt;
  std::ranges::sort(statuses, {}, &MemberStatus::id);
  return Plan::make(std::move(statuses), options_.rules);
}

std::string QuorumClient::objection_to(const Plan& plan, Clock::time_point& patient_until,
                                       const std::stop_token& stop) {
  const int own = plan.place_of(identity_.id);
  if (own < 0) return "";
  if (plan.members[own].request_id != request_id_) return "the lighthouse answered an earlier request";
  if (plan.task == Plan::Task::kWait) return contains(plan.reloaders, own) ? "" : plan.obstacle;

  // A newcomer that waits through a long step uses up the lighthouse's patience, which then issues a quorum to the
  // first majority. Taking it would leave a healthy replica behind, to heal, and to start the same again.
  std::erase_if(expected_, [&](const MemberStatus& one) {
    if (plan.place_of(one.id) >= 0 || Clock::now() > patient_until) return true;
    const PeerClient peer_server(one.peer_servers.front(), one.id, options_.secret);
    return !peer_server.send(wire::kPing, {}, kPingLimit, stop).receipt.value_or(wire::Receipt()).all_ranks_answer;
  });
  const std::string missing = expected_.empty() ? "" : expected_.front().name();
  expected_.insert(expected_.end(), plan.members.begin(), plan.members.end());
  if (missing.empty()) return "";
  patient_until = std::min(patient_until, Clock::now() + options_.timeout);
  return fmt::format("the quorum lacks {}, which is alive", missing);
}

std::shared_ptr<Link> QuorumClient::link_for(const Plan& plan, int own) {
  if (link_ && link_->team() == plan.link) {
    link_->renew(plan);
    return link_;
  }
  if (link_) {
    link_->close();
    closed_links_.push_back(std::move(link_));
  }
  std::erase_if(closed_links_, [](const std::shared_ptr<Link>& link) { return !link->is_still_connecting(); });
  return link_ = std::make_shared<Link>(plan, Endpoint{own, rank_}, peer_server_, options_);
}

std::string QuorumClient::obstacle() const {
  if (const std::optional<int> rank = peer_server_.silent_rank()) return fmt::format("rank {} does not answer", *rank);
  if (lighthouse_ && !lighthouse_->answers())
    return fmt::format("the lighthouse at {} does not answer", options_.lighthouse.url());
  const std::scoped_lock lock(mutex_);
  if (Clock::now() - objected_at_ < std::chrono::seconds(2)) return objection_;
  return "the lighthouse waits for other replicas; its status page says why";
}

}  // namespace shardtune::quorum

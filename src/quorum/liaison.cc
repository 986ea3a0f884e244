#include "quorum/liaison.h"

#include <algorithm>
#include <random>

#include "base/log.h"
#include "quorum/pause.h"
#include "quorum/roll_call.h"

namespace shardtune::quorum {
namespace {

constexpr Duration kBetweenRequests{50};
// A replica that lives answers a ping much sooner.
constexpr Duration kPingLimit{200};

Standing new_identity(comm::Group& ranks, const ReplicaOptions& options) {
  std::random_device random;
  const auto now = std::chrono::duration_cast<Duration>(std::chrono::system_clock::now().time_since_epoch());
  return {.id = ranks.broadcast(fmt::format("{}:{:08x}{:04x}", options.name, random(), random() & 0xffff)),
          .settings = options.settings,
          .started_ms = now.count()};
}

bool contains(const std::vector<int>& places, int place) { return std::ranges::count(places, place) > 0; }

}  // namespace

Liaison::Liaison(comm::Group& ranks, const ReplicaOptions& options)
    : options_(options),
      rank_(ranks.rank()),
      identity_(new_identity(ranks, options)),
      // Well within the timeout, so that the lighthouse has dropped a frozen replica by the time that its peers do.
      station_({comm::own_address_beside(options.lighthouse), rank_ == 0 ? options.port : 0}, identity_.id,
               rank_ == 0 ? ranks.size() : 1, std::min(options.timeout / 2, Duration(1000)), options.secret) {
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const std::string address = ranks.broadcast(station_.address().text(), rank);
    identity_.stations.push_back(comm::Address::parse(address).value_or(comm::Address()));
    if (rank_ == 0 && rank > 0) other_ranks_.emplace_back(identity_.stations.back(), identity_.id, options.secret);
  }
  roll_call_ = start_roll_call(ranks, station_, identity_, options);
  if (rank_ == 0) lighthouse_.emplace(options, identity_.id, [this] { return !station_.silent_rank(); });
}

Liaison::~Liaison() {
  lighthouse_.reset();
  if (link_) link_->close();
}

Round Liaison::meet(Standing standing, const std::stop_token& stop) {
  const std::string key = fmt::format("quorum/{}", ++rounds_);
  const std::string quorum =
      rank_ == 0 ? find_quorum(std::move(standing), stop) : station_.take(key, stop).value_or("");
  for (const RemoteStation& rank : other_ranks_) {
    const wire::Note note{.ticket = ticket_, .key = key, .value = quorum};
    while (!rank.send(wire::kPost, note, std::nullopt, stop).receipt && pause_for(kBetweenRequests, stop)) continue;
  }
  std::optional<Plan> plan = plan_for(quorum);
  if (!plan || stop.stop_requested()) throw AttemptFailed("this replica has left");

  Round round{*std::move(plan)};
  round.own = round.plan.place_of(identity_.id);
  if (round.own < 0 || round.plan.task == Plan::Task::kWait || round.plan.task == Plan::Task::kFinish) return round;
  station_.forget_before(round.plan.members[round.own].ticket);
  round.link = link_for(round.plan, round.own);
  const std::stop_callback leave(stop, [&] { round.link->break_off("this replica has left"); });
  try {
    round.link->connect();
  } catch (const AttemptFailed& failure) {
    // It may have broken before this quorum, and then gave up only the ticket before.
    give_up(round, failure.what());
  }
  return round;
}

void Liaison::give_up(const Round& round, const std::string& reason) {
  round.link->break_off(reason);
  station_.give_up(round.plan.members[round.own].ticket);
}

std::string Liaison::find_quorum(Standing standing, const std::stop_token& stop) {
  Clock::time_point patient_until = Clock::time_point::max();
  do {
    // A request counts as a heartbeat.
    if (station_.silent_rank()) continue;
    standing.ticket = ++ticket_;
    standing.link = link_ && link_->is_whole() ? link_->team() : Team();
    const std::string quorum = ask_lighthouse(standing, stop);
    if (const std::optional<Plan> plan = plan_for(quorum)) {
      const std::string objection = objection_to(*plan, patient_until, stop);
      if (objection.empty()) return quorum;
      object(objection);
    }
    // The others may have been given a quorum with this request in it.
    station_.give_up(ticket_);
  } while (pause_for(kBetweenRequests, stop));
  return "";
}

std::string Liaison::ask_lighthouse(const Standing& standing, const std::stop_token& stop) {
  try {
    return lighthouse_ ? lighthouse_->ask(standing.as_member(options_.secret), stop).value_or("") : "";
  } catch (const InputError& refusal) {
    if (!standing.veteran) throw;
    // Another server has taken the lighthouse's place. That may be put right, and there are steps to save if it is not.
    object(refusal.what());
    return "";
  }
}

void Liaison::object(const std::string& objection) {
  const std::scoped_lock lock(mutex_);
  objection_ = objection;
  objected_at_ = Clock::now();
}

std::optional<Plan> Liaison::plan_for(const std::string& quorum) {
  std::vector<Standing> standings;
  for (const Member& member : wire::decode_quorum(quorum).value_or(Quorum()).members) {
    std::optional<Standing> standing = Standing::of(member, options_.secret);
    if (!standing && !std::exchange(has_warned_of_strangers_, true))
      log::warn("the quorum has a member that is no shardtune replica, and is ignored: {:?}", member.id);
    if (standing) standings.push_back(*std::move(standing));
  }
  if (std::ranges::find(standings, identity_.id, &Standing::id) == standings.end()) return std::nullopt;
  std::ranges::sort(standings, {}, &Standing::id);
  return Plan::make(std::move(standings), options_.rules);
}

std::string Liaison::objection_to(const Plan& plan, Clock::time_point& patient_until, const std::stop_token& stop) {
  const int own = plan.place_of(identity_.id);
  if (own < 0) return "";
  if (plan.members[own].ticket != ticket_) return "the lighthouse answered an earlier request";
  if (plan.task == Plan::Task::kWait) return contains(plan.reloaders, own) ? "" : plan.obstacle;

  // A newcomer that waits through a long step uses up the lighthouse's patience, which then issues a quorum to the
  // first majority. Taking it would leave a healthy replica behind, to heal, and to start the same again.
  std::erase_if(expected_, [&](const Standing& one) {
    if (plan.place_of(one.id) >= 0 || Clock::now() > patient_until) return true;
    const RemoteStation station(one.stations.front(), one.id, options_.secret);
    return !station.send(wire::kPing, {}, kPingLimit, stop).receipt.value_or(wire::Receipt()).all_ranks_answer;
  });
  const std::string missing = expected_.empty() ? "" : expected_.front().name();
  expected_.insert(expected_.end(), plan.members.begin(), plan.members.end());
  if (missing.empty()) return "";
  patient_until = std::min(patient_until, Clock::now() + options_.timeout);
  return fmt::format("the quorum lacks {}, which is alive", missing);
}

std::shared_ptr<Link> Liaison::link_for(const Plan& plan, int own) {
  if (link_ && link_->team() == plan.link) {
    link_->renew(plan);
    return link_;
  }
  if (link_) {
    link_->close();
    closed_links_.push_back(std::move(link_));
  }
  std::erase_if(closed_links_, [](const std::shared_ptr<Link>& link) { return !link->is_still_connecting(); });
  return link_ = std::make_shared<Link>(plan, own, rank_, station_, options_);
}

std::string Liaison::obstacle() const {
  if (const std::optional<int> rank = station_.silent_rank()) return fmt::format("rank {} does not answer", *rank);
  if (lighthouse_ && !lighthouse_->answers())
    return fmt::format("the lighthouse at {} does not answer", options_.lighthouse.url());
  const std::scoped_lock lock(mutex_);
  if (Clock::now() - objected_at_ < std::chrono::seconds(2)) return objection_;
  return "the lighthouse waits for other replicas; its status page says why";
}

}  // namespace shardtune::quorum

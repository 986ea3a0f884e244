#include "quorum/lighthouse.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <csignal>
#include <ranges>

#include "base/environment.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/user_secret.h"
#include "comm/rendezvous.h"
#include "quorum/member_status.h"
#include "quorum/pause.h"
#include "quorum/wire.h"

namespace shardtune::quorum {
namespace {

std::vector<comm::Address> status_addresses(const LighthouseOptions& options) {
  if (options.status_bind) return {*options.status_bind};
  const comm::Address& bind = options.bind;
  if (bind.port == 0 || bind.port == UINT16_MAX) return {{bind.host, 0}};
  return {{bind.host, bind.port + 1}, {bind.host, 0}};
}

bool is_on_loopback(const comm::Address& address) {
  return address.host == "localhost" || comm::is_loopback(address.host);
}

// torchft's clients cannot prove a secret. Whoever sets one means it to be asked of everyone.
rpc::Exempt who_is_exempt(const LighthouseOptions& options) {
  if (options.allow_anyone) return rpc::Exempt::kEveryone;
  const bool trusts_owner = is_on_loopback(options.bind) && !environment_variable(kSecretVariable);
  return trusts_owner ? rpc::Exempt::kOwner : rpc::Exempt::kNobody;
}

// It travels in addresses, so it opens the status page and nothing else.
std::string status_token(const Secret& secret) { return secret.prove("status page").substr(0, 32); }

void announce(const Quorum& quorum) {
  constexpr size_t kMostNamed = 8;
  int64_t step = 0;
  for (const Member& member : quorum.members) step = std::max(step, member.step);
  log::info("quorum {} after step {} has {}: {}{}", quorum.id, step, counted(std::ssize(quorum.members), "replica"),
            fmt::join(quorum.members | std::views::take(kMostNamed) | std::views::transform(&Member::id), ", "),
            quorum.members.size() > kMostNamed ? " and others" : "");
}

}  // namespace

Lighthouse::Lighthouse(const LighthouseOptions& options, const Secret& secret, rpc::Exempt exempt)
    : membership_(options.rules),
      server_(options.bind, "--bind", secret, std::bind_front(&Lighthouse::handle, this), exempt),
      page_(status_addresses(options), exempt == rpc::Exempt::kEveryone ? "" : status_token(secret),
            [this] { return status(); }),
      ticker_([this, tick = options.tick](const std::stop_token& stop) {
        while (pause_for(tick, stop)) {
          const std::scoped_lock lock(mutex_);
          std::erase_if(waiters_, [](const Waiter& waiter) { return waiter.call.has_ended(); });
          membership_.forget_the_dead(Clock::now());
          advance();
        }
      }) {}

void Lighthouse::handle(const std::string& method, const std::string& request, const rpc::Call& call) {
  const std::scoped_lock lock(mutex_);
  if (method == wire::kHeartbeat) {
    const std::optional<std::string> id = wire::decode_heartbeat(request);
    if (!id) return call.refuse(rpc::Code::kInvalid, "the request is no heartbeat");
    membership_.heard_from(*id, Clock::now());
    return call.answer("");
  }
  if (method != wire::kQuorum) return call.refuse(rpc::Code::kUnimplemented, "a lighthouse has no method " + method);
  const std::optional<Member> member = wire::decode_request(request);
  if (!member) return call.refuse(rpc::Code::kInvalid, "the request names no requester");
  membership_.heard_from(member->id, Clock::now());
  membership_.join(*member, Clock::now());
  waiters_.push_back({*member, call});
  advance();
}

void Lighthouse::advance() {
  const int64_t before = membership_.last_quorum().id;
  const std::optional<Quorum> quorum = membership_.advance(Clock::now());
  if (!quorum) return;
  if (quorum->id != before) announce(*quorum);
  const auto response = std::make_shared<const std::string>(wire::encode_quorum(*quorum));
  for (const Waiter& waiter : waiters_) {
    if (membership_.was_in_last_quorum(waiter.member.id)) waiter.call.answer(response);
  }
  std::erase_if(waiters_, [](const Waiter& waiter) { return waiter.call.has_ended(); });
  for (const Waiter& left_out : waiters_) membership_.join(left_out.member, Clock::now());
}

Json Lighthouse::status() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  Json replicas = Json::array();
  for (const auto& [id, record] : membership_.records()) {
    const std::optional<double> share = MemberStatus::share_of(record.member);
    const bool in_quorum = membership_.was_in_last_quorum(id);
    replicas.push_back({{"id", id},
                        {"address", record.member.address},
                        {"ranks", record.member.ranks},
                        {"share", share && in_quorum ? Json(*share) : Json()},
                        {"step", record.member.step},
                        {"in_quorum", in_quorum},
                        {"asking", record.joined.has_value()},
                        {"alive", membership_.is_alive(record, now)},
                        {"heartbeat_age_ms", std::chrono::duration_cast<Duration>(now - record.last_heard).count()}});
  }
  const MembershipRules& rules = membership_.rules();
  return {{"version", 1},
          {"quorum_id", membership_.last_quorum().id},
          {"next_quorum", membership_.decide(now).reason},
          {"min_replicas", rules.min_replicas},
          {"join_timeout_ms", rules.join_timeout.count()},
          {"heartbeat_timeout_ms", rules.heartbeat_timeout.count()},
          {"replicas", replicas}};
}

void serve_until_signalled(const LighthouseOptions& options,
                           const std::function<void(const comm::Address&)>& on_ready) {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int /*signal*/) { _exit(0); });
  const Secret secret(options.allow_anyone ? "" : user_secret());
  const Lighthouse lighthouse(options, secret, who_is_exempt(options));
  const comm::Address& address = lighthouse.address();
  log::info("listening at {}; the status page is {}", address.url(), lighthouse.status_address().url());
  if (!options.allow_anyone && !is_on_loopback(lighthouse.status_address()))
    log::info("from another host, add /?token={} to the status page's address", status_token(secret));
  if (!options.allow_anyone && !is_on_loopback(address) && !environment_variable(kSecretVariable)) {
    log::info("replicas need the secret in {}; on a host that lacks that file, copy it or set {} to its text",
              user_secret_path().string(), kSecretVariable);
  }
  on_ready(address);
  while (true) pause();
}

}  // namespace shardtune::quorum

#include "launch/rank_meeting.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

#include "base/environment.h"
#include "base/log.h"
#include "base/user_secret.h"
#include "launch/launcher.h"
#include "launch/roll_call.h"
#include "quorum/secret.h"

namespace shardtune::launch {
namespace {

using std::chrono::seconds;

// A launcher starts the ranks of one host together.
constexpr seconds kPatienceAfterRefusalOnOneHost{10};
constexpr seconds kShortestRestartPatience{20};
// A mistake is shown while its rank still waits for the others, unless they come at once.
constexpr seconds kRefusalShownAfter{2};

comm::Credentials from_secret(std::string text, std::string mismatch) {
  const quorum::Secret secret(std::move(text));
  return {.prove = [secret](std::string_view claim) { return secret.prove(claim); },
          .accepts = [secret](int /*socket*/, std::string_view claim,
                              std::string_view proof) { return secret.accepts(claim, proof); },
          .mismatch = std::move(mismatch)};
}

// With no secret a proof still shows that its maker knew the claim, which after the meeting holds the run's token.
comm::Credentials from_owner_and_claim() {
  const comm::Credentials owner = comm::Credentials::of_socket_owner();
  comm::Credentials both = from_secret("of this host's user", owner.mismatch);
  both.accepts = [owner, knows_claim = both.accepts](int socket, std::string_view claim, std::string_view proof) {
    return owner.accepts(socket, claim, proof) && knows_claim(socket, claim, proof);
  };
  return both;
}

// The log is quiet on every rank but 0, and that may be the one that is awaited.
void say(const std::string& text) { std::fputs((text + "\n").c_str(), stderr); }

void tell_other_ranks(const Launch& launch, const std::string& refusal) {
  try {
    if (launch.seat) {
      log::set_quiet(false);
      return RollCall(launch, {}).tell_of_mistake(refusal);
    }
    comm::MeetingOptions options = meeting_options(launch);
    options.notify_after = kRefusalShownAfter;
    options.notify = [&](const std::string& text) { say(fmt::format("{}\nto tell the others: {}", refusal, text)); };
    comm::meet(launch.rendezvous, {launch.first_rank, launch.ranks, refusal, launch.own_ranks}, options);
  } catch (const std::runtime_error&) {
    // This is how a refused meeting ends. Whatever else went wrong matters less than the refusal.
    return;
  }
}

bool is_local_path(std::string_view key) {
  constexpr std::array<std::string_view, 8> kKeys = {
      "model",     "data.train",           "data.validation",   "data.template",
      "lora.init", "parallel.offload_dir", "objective.teacher", "objective.teacher_adapter"};
  return std::ranges::find(kKeys, key) != kKeys.end();
}

}  // namespace

comm::Credentials credentials_of(const Launch& launch) {
  if (launch.own_ranks == launch.ranks)
    return from_secret(comm::random_token(), "it was not started by this run's launcher");
  if (environment_variable(kSecretVariable)) {
    return from_secret(user_secret(), fmt::format("it has another secret; set {} to the same text for every rank, and "
                                                  "give each job its own --master-port",
                                                  kSecretVariable));
  }
  if (launch.rendezvous.single_host) return from_owner_and_claim();
  return from_secret(user_secret(),
                     fmt::format("it has another secret; copy {} from the host of rank 0 to the others, or set {} to "
                                 "the same text on all, and give each job its own --master-port",
                                 user_secret_path().string(), kSecretVariable));
}

comm::Duration patience_after_refusal(const comm::Rendezvous& rendezvous) {
  return rendezvous.single_host ? kPatienceAfterRefusalOnOneHost : comm::MeetingOptions().patience_after_refusal;
}

comm::MeetingOptions meeting_options(const Launch& launch) {
  comm::MeetingOptions options{.credentials = credentials_of(launch), .notify = say};
  options.patience_after_refusal = patience_after_refusal(launch.rendezvous);
  const bool others_are_near = launch.seat || (launch.max_restarts > 0 && !launch.restart_cause.empty());
  if (others_are_near && launch.longest_silence) {
    // Another host may need a whole timeout more to see the loss.
    options.patience = std::max<comm::Duration>(2 * *launch.longest_silence, kShortestRestartPatience);
  } else if (!launch.rendezvous.single_host) {
    // At the first start, a host that cannot be found is a mistake and not worth waiting for.
    comm::route_to(launch.rendezvous.host);
  }
  return options;
}

void check_before_meeting(const Launch& launch, const std::function<void()>& check) {
  try {
    check();
  } catch (const std::exception& error) {
    if (!launch.starts_all()) tell_other_ranks(launch, error.what());
    throw;
  }
}

void check_together(comm::Group& group, const std::function<void()>& check) {
  std::string refusal;
  try {
    check();
  } catch (const InputError& error) {
    refusal = error.what();
  }
  const std::vector<size_t> lengths = group.gather(refusal.size());
  const auto first = std::ranges::find_if(lengths, [](size_t length) { return length > 0; });
  if (first == lengths.end()) return;
  const int rank = static_cast<int>(first - lengths.begin());
  refusal = group.broadcast(refusal, rank);
  leave_together(group);
  throw InputError("rank {}: {}", rank, refusal);
}

void check_same_recipe(comm::Group& group, const recipe::Recipe& recipe) {
  const std::vector<recipe::KeyValue> own = recipe::key_values(recipe);
  const bool same_keys = group.gather(own.size()).front() == own.size();
  check_together(group, [&] {
    if (!same_keys) throw InputError("rank 0 is another version of shardtune; install the same one on every host");
  });
  std::vector<std::string> first;
  first.reserve(own.size());
  for (const recipe::KeyValue& entry : own) first.push_back(group.broadcast(entry.value));
  check_together(group, [&] {
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i].value == first[i] || is_local_path(own[i].key)) continue;
      throw InputError("rank 0 has {} {}, not {}; start every rank with the same recipe", own[i].key, first[i],
                       own[i].value);
    }
  });
}

}  // namespace shardtune::launch

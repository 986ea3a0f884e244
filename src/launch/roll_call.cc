#include "launch/roll_call.h"

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "launch/rank_meeting.h"
#include "launch/stop_request.h"

namespace shardtune::launch {
namespace {

using comm::Duration;

constexpr Duration kTurn{50};
constexpr Duration kBetweenLooks{250};
// A launcher is busy for a moment when it starts or ends its ranks.
constexpr Duration kShortestSilence{2000};
// For the hosts that have lost their caller to find the next.
constexpr Duration kTimeToSettle{2000};
// A refusal may pass, as when a lost host's rank 0 still has the output folder. Each wait is as long as all before it.
constexpr Duration kFirstRetry{2000};
constexpr Duration kMistakeShownAfter{2000};

double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

// The ranks will tell each other of an interface that has no address.
std::string chosen_address_if_any() {
  try {
    return comm::address_of_chosen_interface().value_or("");
  } catch (const InputError&) {
    return "";
  }
}

}  // namespace

RollCall::RollCall(const Launch& launch, Options options)
    : seat_(launch.seat.value_or(Seat())),
      master_(launch.rendezvous),
      options_(std::move(options)),
      longest_silence_(std::max(launch.longest_silence.value_or(std::chrono::minutes(1)), kShortestSilence)),
      chosen_address_(master_.single_host ? "" : chosen_address_if_any()),
      own_{.host = {.index = seat_.index, .name = comm::host_name(), .token = comm::random_token()},
           .flags =
               fmt::format("--nnodes {}:{} --max-restarts {}", seat_.fewest_hosts, seat_.hosts, launch.max_restarts)},
      decision_words_(HostLink::words(decision_.to_text())),
      clock_(kTurn) {
  // Many hosts resolve their own name to loopback.
  const std::string routed = comm::route_to(master_.host).local;
  comm::Descriptor listener;
  if (seat_.index == 0) {
    comm::Rendezvous own = master_;
    own.listen();
    listener = comm::Descriptor(own.listener);
    own_.host.port = own.port;
  } else {
    listener = listen_at_free_port(own_.host.port);
    own_.host.address = chosen_address_.empty() && !comm::is_loopback(routed) ? routed : chosen_address_;
  }
  own_.meeting.host = chosen_address_.empty() ? own_.host.address : chosen_address_;
  tree_ = std::make_unique<HostTree>(credentials_of(launch), std::move(listener), own_.host.port,
                                     comm::Address{master_.host, master_.port}, longest_silence_);
}

comm::Descriptor RollCall::listen_at_free_port(int& port) const {
  comm::Rendezvous own{.single_host = master_.single_host};
  if (chosen_address_.empty()) {
    own.listen();
  } else {
    own.listener = comm::listen_only_at(chosen_address_, own.port);
  }
  port = own.port;
  return comm::Descriptor(own.listener);
}

void RollCall::stand(Standing::State state, const std::string& error) {
  own_.state = state;
  own_.error = error;
  own_words_ = HostLink::words(own_.to_text());
}

void RollCall::take_turn(Duration longest_wait) {
  expect(tree_ != nullptr, "no roll call in a rank");
  HostTree& tree = *tree_;
  tree.await_news(longest_wait);
  now_ = clock_.read();
  tree.work(own_, own_words_, sought_, now_);
  sought_.clear();
  if (tree.is_caller()) {
    call_roll();
    tree.tell_followers(decision_words_);
  } else {
    present_.clear();
    adopt(tree.word_of_caller());
    // Those that follow this host will find its caller.
    static const HostLink::Words kWait = HostLink::words(Decision().to_text());
    tree.tell_followers(kWait);
  }
  tree.learn(decision_.roll);
}

void RollCall::call_roll() {
  Attendance attendance{.present = tree_->standings(own_), .may_retry = waited_ >= retry_after_};
  std::vector<std::string> tokens;
  std::set<int> indices;
  for (const Standing* one : attendance.present) {
    tokens.push_back(one->host.token);
    indices.insert(one->host.index);
  }
  have_come_.insert(indices.begin(), indices.end());

  const Roll& last = newest_roll(attendance);
  tree_->learn(last);
  for (const Host& member : last.hosts) {
    if (!own_.waits() || indices.contains(member.index)) continue;
    sought_.insert(member.index);
    if (tree_->is_gone(member.index) || locks_.is_gone(member)) attendance.gone.insert(member.index);
    // It will come, and may know of a newer generation.
    if (tree_->answers(member.index)) changed_at_ = now_;
  }
  // News of one host's end may come over a link that is just back, ahead of the other hosts.
  if (present_ != tokens || gone_ != attendance.gone) changed_at_ = now_;
  present_ = std::move(tokens);
  gone_ = attendance.gone;
  attendance.is_settled = now_ - changed_at_ >= kTimeToSettle;
  adopt(decide(attendance, seat_));
}

void RollCall::adopt(Decision decision) {
  // The host that brought the news of the end has left since.
  if (decision_.ends_run()) return;
  if (decision.ends_run() && decision.roll.generation < roll().generation) return;
  if (decision.kind == decision_.kind && decision.roll.is(decision_.roll) && decision.text == decision_.text) return;
  decision_ = std::move(decision);
  decision_words_ = HostLink::words(decision_.to_text());
}

bool RollCall::attend(Launch& launch, Standing::State state, const std::string& error) {
  comm::Descriptor listener = listen_at_free_port(own_.meeting.port);
  own_.host.ranks = launch.own_ranks;
  stand(state, error);
  if (state != Standing::State::kRefused) {
    waited_ = {};
    announced_.clear();
  }
  retry_after_ = waited_ + std::max(waited_, kFirstRetry);
  if (roll().generation == 0 && seat_.index == 0)
    log::info("waiting for all {} hosts at {}", seat_.hosts, comm::Address{master_.host, master_.port}.text());

  for (Duration wait{};; wait = kTurn) {
    const Duration before = now_;
    take_turn(wait);
    if (decision_.kind == Decision::Kind::kFinish) return false;
    if (decision_.kind == Decision::Kind::kFail) throw RunError("{}", decision_.text);
    if (decision_.kind == Decision::Kind::kRefuse) {
      tell_latecomers();
      throw InputError("{}", decision_.text);
    }
    if (decision_.roll.generation > roll().generation && decision_.roll.has(own_.host)) break;
    if (stop_requested()) throw Interrupted("stopped by a signal while waiting for the other hosts");
    if (roll().generation == 0 && !tree_->objection().empty()) {
      throw InputError("cannot join host 0 at {}: {}", comm::Address{master_.host, master_.port}.text(),
                       tree_->objection());
    }
    if (decision_.kind == Decision::Kind::kRegroup && !decision_.roll.has(own_.host))
      announce_once("the run has gone on without this host; waiting for the end of a step to join it");
    if (decision_.kind != Decision::Kind::kWait) continue;
    keep_waiting(before);
    // At the first start, the other hosts may need this one to tell them so.
    const bool may_leave = roll().generation > 0 || waited_ > longest_silence_;
    if (may_leave && now_ - looked_at_ >= kBetweenLooks) {
      looked_at_ = now_;
      if (options_.has_finished()) return false;
    }
  }
  take_place(launch, std::move(listener));
  return true;
}

void RollCall::keep_waiting(Duration since) {
  waited_ += now_ - since;
  const comm::MeetingOptions usual;
  const bool is_first = roll().generation == 0;
  const Duration patience = is_first ? std::max(options_.give_up, usual.patience) : options_.give_up;
  // Without a reason the wait may be about to end.
  if (waited_ >= patience + (decision_.text.empty() ? longest_silence_ + kTimeToSettle : Duration())) {
    throw RunError("waited {} (fault_tolerance.give_up) in vain for {}", format_duration(in_seconds(patience)),
                   decision_.text.empty() ? "the other hosts to agree; check the links between them" : decision_.text);
  }
  if (decision_.text.empty() || (is_first && waited_ < usual.notify_after)) return;
  announce_once(fmt::format("waiting up to {} for {}", format_duration(in_seconds(patience)), decision_.text));
}

void RollCall::announce_once(const std::string& text) {
  // A refusal's figures may change from one try to the next.
  const std::string gist = text.substr(0, text.find(':'));
  if (std::exchange(announced_, gist) != gist) log::line(text);
}

void RollCall::take_place(Launch& launch, comm::Descriptor listener) {
  own_.last = decision_.roll;
  stand(Standing::State::kRunning, "");
  const Roll& next = roll();
  launch.ranks = next.ranks();
  launch.first_rank = next.first_rank_of(own_.host);
  launch.local_ranks = master_.single_host ? launch.ranks : launch.own_ranks;
  launch.restart_cause = next.cause;
  if (next.hosts.size() == 1) {
    // Its own link may be the one that is down.
    launch.rendezvous = {};
    if (launch.ranks > 1) launch.rendezvous.listen();
    return;
  }
  launch.rendezvous = {.host = next.meeting.host.empty() ? master_.host : next.meeting.host,
                       .port = static_cast<uint16_t>(next.meeting.port),
                       .single_host = master_.single_host,
                       .listener = launch.first_rank == 0 ? listener.release() : -1};
}

bool RollCall::tend() {
  if (clock_.read() - now_ >= kTurn) take_turn({});
  if (now_ - looked_at_ >= kBetweenLooks) {
    looked_at_ = now_;
    if (const std::optional<fs::path> file = options_.lock_file()) locks_.keep_up(*file, own_.host, roll());
  }
  return decision_.kind == Decision::Kind::kRegroup;
}

void RollCall::leave(Standing::State state, const std::string& error) {
  stand(state, error);
  take_turn({});
}

void RollCall::tell_of_mistake(const std::string& error) {
  stand(Standing::State::kMistaken, error);
  const auto has_been_heard = [&] {
    if (decision_.roll.generation > 0 || !tree_->objection().empty()) return true;
    return seat_.index == 0 ? std::ssize(have_come_) == seat_.hosts : !tree_->is_caller() && decision_.ends_run();
  };
  for (bool is_shown = false; !has_been_heard() && now_ < patience_after_refusal(master_);) {
    decision_ = {};
    take_turn(kTurn);
    if (now_ >= kMistakeShownAfter && !std::exchange(is_shown, true))
      log::info("{}\nwaiting for the other hosts, to tell them", error);
  }
}

void RollCall::tell_latecomers() {
  const Duration end = now_ + patience_after_refusal(master_);
  while (tree_->is_caller() && roll().generation == 0 && std::ssize(have_come_) < seat_.hosts && now_ < end &&
         !stop_requested())
    take_turn(kTurn);
}

void RollCall::close_in_child() {
  tree_.reset();
  locks_ = {};
}

}  // namespace shardtune::launch

#include "shadow/shadow.h"

#include <algorithm>
#include <csignal>

#include "base/json.h"
#include "base/log.h"
#include "comm/hand_over.h"
#include "ops/gpu/settled_values.h"

namespace shardtune::shadow {
namespace {

// With no whole step between them. A keeper that is killed for lack of memory would otherwise be seeded for ever.
constexpr int kMostLossesInARow = 3;

// The source that has an element, and the end of its range there.
std::pair<const Source*, int64_t> holder_of(int64_t element, std::span<const Source> sources) {
  for (const Source& source : sources) {
    const auto after = std::ranges::upper_bound(source.ranges, element, {}, &Range::first);
    if (after == source.ranges.begin()) continue;
    const int64_t end = std::prev(after)->first + std::prev(after)->count;
    if (element < end) return {&source, end};
  }
  throw ChannelLost("it has the state of another model");
}

}  // namespace

// The store's thread for transfers submits the jobs, and may go on for a moment after a failure.
struct Shadow::Sender {
  std::mutex mutex;
  bool is_open = true;
  Worker worker{ops::run_kernels_on_this_thread_only};
};

Shadow::Shadow(ShadowOptions options, const std::optional<Recovery>& recovery, const shard::ShardedStore& store,
               const ops::Kernels& kernels, comm::Group& group, comm::WatchedGroup* watched)
    : options_(std::move(options)),
      group_(group),
      state_(store, options_.optimizer, options_.portable, group.rank()),
      staging_(kernels),
      staging_to_hand_over_(kernels),
      sender_(std::make_shared<Sender>()) {
  if (watched != nullptr) {
    watcher_ = std::jthread([this, watched](const std::stop_token& stop) {
      ops::run_kernels_on_this_thread_only();
      if (watched->await_verdict(stop)) hand_over();
    });
  }
  connect(recovery ? std::optional(recovery->commit) : std::nullopt);
  if (!recovery) return;
  current_ = recovery->commit;
  sources_ = recovery->sources;
  std::ranges::stable_partition(sources_, [&](const Source& of) { return of.keeper == links_->greeting().keeper; });
}

Shadow::~Shadow() {
  is_ending_ = true;
  const std::scoped_lock lock(sender_->mutex);
  sender_->is_open = false;
  sender_->worker.stop();
}

void Shadow::connect(const std::optional<Commit>& adopted) {
  links_.reset();  // A keeper takes one connection from each rank.
  links_ = std::make_unique<KeeperLinks>(options_.keeper, options_.own_address, state_.schema(), adopted, group_,
                                         is_ending_);
  own_keeper_ = links_->greeting().process;
  failure_.clear();
  const std::scoped_lock lock(mutex_);
  next_.generation = links_->generation();
  epoch_ = links_->epoch();
  is_alone_ = !spans_hosts();
}

void Shadow::read(const shard::StateRange& range, const ops::Matrix& values) {
  const Schema& schema = state_.schema();
  const auto [tensor, first_word] = state_.locate(range);
  const int64_t block_bytes = schema.bytes_of({tensor, {0, ops::kBlockElements}}, range.vector).count;
  const int64_t start = schema.range_of({tensor}).first;
  const int64_t place = schema.bytes_of({tensor}, range.vector).first;
  // Counts the bytes of the tensor's vector, in which the range may begin and end within a block.
  int64_t at = first_word * ops::bytes_of(values.type);
  try {
    for (std::span<std::byte> rest = values.bytes(); !rest.empty();) {
      const auto [source, end] = holder_of(start + at / block_bytes * ops::kBlockElements, sources_);
      const int64_t count = std::min(std::ssize(rest), (end - start) / ops::kBlockElements * block_bytes - at);
      links_->to(source->keeper).read(place + at, rest.first(count));
      rest = rest.subspan(count);
      at += count;
    }
  } catch (const ChannelLost& error) {
    throw comm::PeerLost("lost a keeper of the shadows while loading from it: {}", error.what());
  }
}

void Shadow::seed(int64_t step) {
  // Others may still be reading what a keeper is about to drop.
  group_.barrier();
  {
    const std::scoped_lock lock(mutex_);
    if (sources_.empty()) current_.version = {step, next_.generation};
    next_.step = step + 1;
    state_.note_carried();
    state_.commit_carried();
    has_state_ = true;
  }
  seed_keepers();
}

void Shadow::dismiss() {
  if (sources_.empty()) return;
  group_.barrier();
  connect(std::nullopt);
}

void Shadow::seed_keepers() {
  const bool speaks_for_host = links_->greeting().speaks_for_host;
  with_shadow([&](Channel& /*shadow*/) {
    if (speaks_for_host) prepare(links_->to_own(), /*may_move=*/true);
  });
  group_.barrier();
  with_shadow([&](Channel& shadow) { send_missing(shadow, staging_, /*gives_up=*/false); });
  // What the ranks before left in other places may go once the new ones are whole.
  if (!first_failure().empty() || !speaks_for_host) return;
  with_shadow([&](Channel& /*shadow*/) { links_->to_own().ask(Request::kTrim, {}); });
}

// A keeper that moves between memory and disk starts empty.
void Shadow::prepare(Channel& channel, bool may_move) const {
  channel.ask(Request::kPrepare, {{"schema", state_.schema().text()},
                                  {"folder", describe_folder(options_.folder)},
                                  {"may_move", may_move},
                                  {"is_alone", is_alone_},
                                  {"epoch", epoch_},
                                  {"run", options_.run}});
}

// Returns whether anything was.
bool Shadow::send_missing(Channel& channel, Staging& staging, bool gives_up) const {
  const Json claim = {{"commit", describe(current_)}, {"ranges", describe(state_.claim())}};
  const std::vector<Range> missing = ranges_from(channel.ask(Request::kClaim, claim).at("missing"));
  if (missing.empty()) return false;
  state_.send_state(channel, missing, staging, gives_up);
  channel.ask(Request::kSeeded, {});
  return true;
}

void Shadow::with_shadow(const std::function<void(Channel&)>& work) {
  if (!failure_.empty()) return;
  try {
    work(links_->to_shadow());
  } catch (const ChannelLost& error) {
    failure_ = error.what();
  }
}

// Of any rank. No rank returns before all have called it.
std::string Shadow::first_failure() {
  const std::vector<char> failed = group_.gather(char{!failure_.empty()});
  const auto first = std::ranges::find(failed, 1);
  return first == failed.end() ? "" : group_.broadcast(failure_, static_cast<int>(first - failed.begin()));
}

shard::GradientListener Shadow::gradient_listener() {
  return [this, sender = sender_](size_t shard, const ops::Mark& mark) {
    const std::scoped_lock lock(sender->mutex);
    if (sender->is_open) sender->worker.submit([this, shard, mark] { send_gradient(shard, mark); });
  };
}

void Shadow::send_gradient(size_t shard, const ops::Mark& mark) {
  with_shadow([&](Channel& shadow) {
    staging_.kernels->follow(mark);
    staging_.kernels->finish();
    state_.send_gradient(shadow, shard, staging_, /*before_norm=*/true);
  });
}

void Shadow::finish_gradient() {
  sender_->worker.wait_for_all();
  state_.note_carried();
  with_shadow([&](Channel& shadow) {
    state_.send_noted_carried(shadow);
    shadow.ask(Request::kGradient, describe(next_));
  });
}

void Shadow::await_other_gradients() {
  {
    const std::scoped_lock lock(mutex_);
    has_gradient_ = true;
  }
  failure_in_step_ = first_failure();
}

void Shadow::commit(const optim::Update& update, std::string line, const std::function<void()>& apply) {
  std::unique_lock lock(mutex_);
  if (is_ending_) throw comm::PeerLost("a rank was lost before step {} was committed", next_.step);
  // If it throws, some weights may have been updated and others not.
  has_state_ = has_gradient_ = false;
  apply();
  current_ = {next_, update, std::move(line)};
  ++next_.step;
  state_.commit_carried();
  has_state_ = true;
  lock.unlock();

  with_shadow([&](Channel& shadow) { shadow.ask(Request::kCommit, describe(current_)); });
  losses_in_a_row_ = failure_in_step_.empty() ? 0 : losses_in_a_row_ + 1;
  if (losses_in_a_row_ > 0 && !has_given_up_) seed_anew(failure_in_step_);
}

void Shadow::seed_anew(const std::string& cause) {
  has_given_up_ = losses_in_a_row_ == kMostLossesInARow;
  if (has_given_up_) {
    log::warn("going on without some of the shadows, so a restart may lose steps: their keeper failed {} times ({})",
              kMostLossesInARow, cause);
    return;
  }
  log::warn("lost a keeper of the shadows in step {} ({}); sending the state again", current_.version.step, cause);
  connect(current_);
  seed_keepers();
}

void Shadow::hand_over() {
  const comm::HandOver under_way;
  // From here on nothing reaches the shadow, which must not get the zeros that are left behind.
  is_ending_ = true;
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(has_state_, false) || options_.keeper.name.empty()) return;
  const ops::gpu::SettledValues settled;
  try {
    Channel own = Channel::dial(options_.keeper.name, {options_.keeper.longest_silence});
    say_hello(own, next_.generation, group_.rank());
    prepare(own, /*may_move=*/false);
    const bool was_missing = send_missing(own, staging_to_hand_over_, /*gives_up=*/true);
    // Otherwise it is the shadow's keeper, and has the gradient too.
    if (!has_gradient_ || (!was_missing && is_alone_)) return;
    for (size_t shard = 0; shard < state_.shards(); ++shard)
      state_.send_gradient(own, shard, staging_to_hand_over_, /*before_norm=*/false);
    state_.send_noted_carried(own);
    own.ask(Request::kGradient, describe(next_));
  } catch (const std::exception& error) {
    log::warn("cannot hand the state of rank {} to its host's keeper: {}", group_.rank(), error.what());
  }
}

void Shadow::kill_own_keeper() const {
  if (const pid_t process = own_keeper_; process > 0) kill(process, SIGKILL);
}

}  // namespace shardtune::shadow

#include "quorum/outboxes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/file.h"
#include "comm/gloo_group.h"
#include "quorum/doorbell.h"

namespace shardtune::quorum {
namespace {

// Less is cheap on a socket too. Ballots are less, so nobody commits a step with a replica that it cannot reach.
constexpr size_t kSmallestShared = 16 << 10;
// A box has its doorbell on a page before the slots.
constexpr size_t kFirstSlot = 4096;

Doorbell& bell_of(const std::shared_ptr<std::byte[]>& box) { return *reinterpret_cast<Doorbell*>(box.get()); }

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

  // Null if it fails.
  std::shared_ptr<std::byte[]> map(size_t bytes, int protection) const {
    void* const memory = mmap(nullptr, bytes, protection, MAP_SHARED, number_, 0);
    if (memory == MAP_FAILED) return nullptr;
    return {static_cast<std::byte*>(memory), [bytes](std::byte* start) { munmap(start, bytes); }};
  }

 private:
  int number_;
};

// Where a peer on the same host finds its inbox.
struct Card {
  int32_t process = 0;
  int32_t descriptor = -1;
};

// The card of a peer on another host leads nowhere, or to a file of some other process, which has another name.
std::shared_ptr<std::byte[]> map_inbox(const Card& card, const std::string& name, size_t bytes) {
  const fs::path path = fmt::format("/proc/{}/fd/{}", card.process, card.descriptor);
  std::error_code elsewhere;
  if (fs::read_symlink(path, elsewhere).string() != fmt::format("/memfd:{} (deleted)", name)) return nullptr;
  return Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)).map(bytes, PROT_READ);
}

template <typename T>
std::vector<T> swap_with_each(comm::Group& group, const std::vector<T>& mine) {
  std::vector<T> theirs(mine.size());
  const auto with = [&](int peer) {
    return comm::Exchange{std::as_bytes(std::span(&mine[peer], 1)),
                          std::as_writable_bytes(std::span(&theirs[peer], 1))};
  };
  group.exchange(with).wait();
  return theirs;
}

}  // namespace

Outboxes::Outboxes(comm::Group& group, const std::string& name, int64_t round_bytes, std::stop_token ended)
    : group_(group), slot_bytes_(round_bytes / group.size()), peers_(group.size()), ended_(std::move(ended)) {
  const size_t bytes = kFirstSlot + kSlots * slot_bytes_;
  const auto box_name = [&](int from, int to) { return fmt::format("shardtune-{}-{}-{}", name, from, to); };
  std::vector<Descriptor> files;
  std::vector<Card> cards(size());
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    const Descriptor& file = files.emplace_back(memfd_create(box_name(rank(), peer).c_str(), MFD_CLOEXEC));
    if (ftruncate(file.number(), static_cast<off_t>(bytes)) != 0) continue;
    peers_[peer].outbox = file.map(bytes, PROT_READ | PROT_WRITE);
    cards[peer] = {getpid(), file.number()};
  }
  cards = swap_with_each(group, cards);

  std::vector<char> is_mapped(size());
  for (int peer = 0; peer < size(); ++peer) {
    if (peers_[peer].outbox) peers_[peer].inbox = map_inbox(cards[peer], box_name(peer, rank()), bytes);
    is_mapped[peer] = peers_[peer].inbox ? 1 : 0;
  }
  const std::vector<char> is_mapped_there = swap_with_each(group, is_mapped);
  for (int peer = 0; peer < size(); ++peer) {
    if (is_mapped[peer] == 0 || is_mapped_there[peer] == 0) peers_[peer] = {};
  }
  on_ended_.emplace(ended_, [this] { disconnect(); });
}

comm::Event Outboxes::exchange(const std::function<comm::Exchange(int peer)>& with) {
  comm::Event rest = group_.exchange([&](int peer) { return post(peers_[peer], with(peer)); });
  return comm::Event([this, rest = std::move(rest)]() mutable {
    rest.wait();
    for (int place = 0; place < size(); ++place) collect(place);
  });
}

// Returns what is left for the group to carry. Both ends decide alike, as each knows both lengths.
comm::Exchange Outboxes::post(Peer& peer, comm::Exchange bytes) const {
  const size_t longer = std::max(bytes.send.size(), bytes.receive.size());
  if (!peer.outbox || longer < kSmallestShared || longer > slot_bytes_) return bytes;
  peer.awaited = bytes.receive;
  // An earlier exchange may have been cut short, and the peer may still be reading the slot.
  if (ended_.stop_requested()) return {};
  peer.slot = (peer.slot + 1) % kSlots;
  std::ranges::copy(bytes.send, peer.outbox.get() + kFirstSlot + peer.slot * slot_bytes_);
  bell_of(peer.outbox).ring();
  return {};
}

void Outboxes::collect(int place) {
  Peer& peer = peers_[place];
  const std::optional<std::span<std::byte>> to = std::exchange(peer.awaited, std::nullopt);
  if (!to) return;
  if (!bell_of(peer.inbox).await_answer_to(bell_of(peer.outbox), ended_))
    throw comm::ConnectionLost(place, "the link has ended");
  std::copy_n(peer.inbox.get() + kFirstSlot + peer.slot * slot_bytes_, to->size(), to->data());
}

void Outboxes::disconnect() const {
  for (const Peer& peer : peers_) {
    if (peer.outbox) bell_of(peer.outbox).disconnect();
  }
}

}  // namespace shardtune::quorum

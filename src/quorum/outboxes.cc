#include "quorum/outboxes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/file.h"

namespace shardtune::quorum {
namespace {

// A socket carries less as cheaply as it carries the notice.
constexpr size_t kSmallestShared = 16 << 10;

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

Outboxes::Outboxes(comm::Group& group, const std::string& name, int64_t round_bytes)
    : group_(group), slot_bytes_(round_bytes / group.size()), peers_(group.size()) {
  const size_t bytes = kSlots * slot_bytes_;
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
}

comm::Event Outboxes::exchange(const std::function<comm::Exchange(int peer)>& with) {
  comm::Event notices = group_.exchange([&](int peer) { return post(peers_[peer], with(peer)); });
  return comm::Event([this, notices = std::move(notices)]() mutable {
    notices.wait();
    for (Peer& peer : peers_) {
      const std::span<std::byte> to = std::exchange(peer.awaited, {});
      if (!to.empty()) std::copy_n(peer.inbox.get() + peer.slot * slot_bytes_, to.size(), to.data());
    }
  });
}

// Returns what is left for the group to carry. Both ends decide alike, as each knows both lengths.
comm::Exchange Outboxes::post(Peer& peer, comm::Exchange bytes) const {
  static constexpr std::byte kNotice{};
  const size_t longer = std::max(bytes.send.size(), bytes.receive.size());
  if (!peer.outbox || longer < kSmallestShared || longer > slot_bytes_) return bytes;
  peer.slot = (peer.slot + 1) % kSlots;
  std::ranges::copy(bytes.send, peer.outbox.get() + peer.slot * slot_bytes_);
  peer.awaited = bytes.receive;
  return {std::span(&kNotice, 1), std::span(&peer.notice, 1)};
}

}  // namespace shardtune::quorum

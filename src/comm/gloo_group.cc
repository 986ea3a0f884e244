#include "comm/gloo_group.h"

#include <ATen/ops/from_blob.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace shardtune::comm {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr auto kMeetingTimeout = std::chrono::minutes(5);
// A slow rank is not a dead one: a step on a CPU can take hours. Death shows as a closed connection.
constexpr auto kTransferTimeout = std::chrono::hours(24 * 7);

std::vector<at::Tensor> as_tensors(std::span<const std::byte> bytes) {
  return {at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
}

template <typename Action>
auto talking_to(int peer, const Action& action) {
  try {
    return action();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    throw PeerLost("lost the connection to rank {}: {}", peer, text.substr(0, text.find('\n')));
  }
}

class GlooGroup final : public Group {
 public:
  GlooGroup(const Rendezvous& rendezvous, int rank, int size) {
    c10d::TCPStoreOptions store{.port = rendezvous.port, .isServer = rank == 0, .timeout = kMeetingTimeout};
    if (rank == 0) store.masterListenFd = rendezvous.listener;
    const auto options = c10d::ProcessGroupGloo::Options::create(kTransferTimeout);
    options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(kLoopback)};
    options->threads = 1;
    backend_ = c10::make_intrusive<c10d::ProcessGroupGloo>(c10::make_intrusive<c10d::TCPStore>(kLoopback, store), rank,
                                                           size, options);
  }

  int rank() const override { return backend_->getRank(); }
  int size() const override { return backend_->getSize(); }

  Event exchange(const std::function<Exchange(int peer)>& with) override {
    // The tag keeps transfers that are under way together apart.
    tag_ = (tag_ + 1) % (1 << 30);
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> pending;
    for (int distance = 1; distance < size(); ++distance) {
      const int peer = (rank() + distance) % size();
      const Exchange bytes = with(peer);
      talking_to(peer, [&] {
        if (!bytes.receive.empty()) {
          std::vector<at::Tensor> tensors = as_tensors(bytes.receive);
          pending.emplace_back(peer, backend_->recv(tensors, peer, tag_));
        }
        if (!bytes.send.empty()) {
          std::vector<at::Tensor> tensors = as_tensors(bytes.send);
          pending.emplace_back(peer, backend_->send(tensors, peer, tag_));
        }
      });
    }
    return Event([pending = std::move(pending)] {
      for (const auto& [peer, work] : pending) talking_to(peer, [&] { work->wait(); });
    });
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  int tag_ = 0;
};

}  // namespace

Rendezvous Rendezvous::on_loopback() {
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  if (listener < 0 || bind(listener, generic, length) != 0 || listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, generic, &length) != 0) {
    throw RunError("cannot listen on {} for the ranks: {}", kLoopback, std::strerror(errno));
  }
  return {listener, ntohs(address.sin_port)};
}

std::unique_ptr<Group> connect_gloo(const Rendezvous& rendezvous, int rank, int size) {
  return talking_to(0, [&] { return std::make_unique<GlooGroup>(rendezvous, rank, size); });
}

}  // namespace shardtune::comm

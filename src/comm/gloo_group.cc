#include "comm/gloo_group.h"

#include <ATen/ops/from_blob.h>

#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/environment.h"

namespace shardtune::comm {
namespace {

constexpr auto kMeetingTimeout = std::chrono::minutes(10);
// A slow rank is not a dead one: a step on a CPU can take hours. Death shows as a closed connection.
constexpr auto kTransferTimeout = std::chrono::hours(24 * 7);

std::vector<at::Tensor> as_tensors(std::span<const std::byte> bytes) {
  return {at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
}

std::string_view first_line(const std::exception& error) {
  const std::string_view text = error.what();
  return text.substr(0, text.find('\n'));
}

template <typename Action>
void talking_to(int peer, const Action& action) {
  try {
    action();
  } catch (const std::exception& error) {
    throw PeerLost("lost the connection to rank {}: {}", peer, first_line(error));
  }
}

// torchrun's store outlives its workers, and still holds the addresses of those that it restarted. So the ranks agree
// on a fresh prefix for their keys: each shows a new random name, and rank 0 answers under that name.
std::string agree_on_prefix(c10d::Store& store, int rank, int size) {
  std::random_device random;
  std::string name = fmt::format("shardtune/{:08x}{:08x}", random(), random());
  const auto hello = [](int of_rank) { return fmt::format("shardtune/hello/{}", of_rank); };
  if (rank != 0) {
    store.set(hello(rank), name);
    const std::string prefix = store.get_to_str(name);
    store.set(fmt::format("{}/heard/{}", prefix, rank), "yes");
    return prefix;
  }
  const auto deadline = std::chrono::steady_clock::now() + kMeetingTimeout;
  for (int peer = 1; peer < size; ++peer) {
    while (!store.check({fmt::format("{}/heard/{}", name, peer)})) {
      if (std::chrono::steady_clock::now() > deadline) throw RunError("rank {} did not come", peer);
      store.set(store.get_to_str(hello(peer)), name);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return name;
}

std::shared_ptr<gloo::transport::Device> choose_interface(c10d::Store& store, const Rendezvous& rendezvous, int rank,
                                                          int size) {
  if (rendezvous.single_host) return c10d::ProcessGroupGloo::createDeviceForHostname(kLoopback);
  Route route = route_to(rendezvous.host);
  store.set(fmt::format("store-address/{}", rank), route.remote);
  if (const std::optional<std::string> names = environment_variable("GLOO_SOCKET_IFNAME")) {
    return c10d::ProcessGroupGloo::createDeviceForInterface(names->substr(0, names->find(',')));
  }
  // Many hosts resolve their own name to loopback. The other hosts know an address of it that they can reach.
  for (int peer = 0; peer < size && is_loopback(route.local); ++peer) {
    route = route_to(store.get_to_str(fmt::format("store-address/{}", peer)));
  }
  return c10d::ProcessGroupGloo::createDeviceForHostname(route.local);
}

class GlooGroup final : public Group {
 public:
  GlooGroup(const Rendezvous& rendezvous, int rank, int size) : tags_(size) {
    const bool serves = rank == 0 && !rendezvous.served_by_launcher;
    c10d::TCPStoreOptions settings{
        .port = rendezvous.port, .isServer = serves, .waitWorkers = false, .timeout = kMeetingTimeout};
    if (serves && rendezvous.listener >= 0) settings.masterListenFd = rendezvous.listener;
    const auto shared = c10::make_intrusive<c10d::TCPStore>(rendezvous.host, settings);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(agree_on_prefix(*shared, rank, size), shared);
    const auto options = c10d::ProcessGroupGloo::Options::create(kTransferTimeout);
    options->devices = {choose_interface(*store, rendezvous, rank, size)};
    options->threads = 1;
    backend_ = c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
  }

  int rank() const override { return backend_->getRank(); }
  int size() const override { return backend_->getSize(); }

  Event exchange(const std::function<Exchange(int peer)>& with) override {
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> pending;
    for (int distance = 1; distance < size(); ++distance) {
      const int peer = (rank() + distance) % size();
      const Exchange bytes = with(peer);
      if (bytes.send.empty() && bytes.receive.empty()) continue;
      // The tag keeps apart a pair's transfers that are under way together.
      const int tag = tags_[peer] = (tags_[peer] + 1) % (1 << 30);
      talking_to(peer, [&] {
        if (!bytes.receive.empty()) {
          std::vector<at::Tensor> tensors = as_tensors(bytes.receive);
          pending.emplace_back(peer, backend_->recv(tensors, peer, tag));
        }
        if (!bytes.send.empty()) {
          std::vector<at::Tensor> tensors = as_tensors(bytes.send);
          pending.emplace_back(peer, backend_->send(tensors, peer, tag));
        }
      });
    }
    return Event([pending = std::move(pending)] {
      for (const auto& [peer, work] : pending) talking_to(peer, [&] { work->wait(); });
    });
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::vector<int> tags_;  // By peer.
};

}  // namespace

std::unique_ptr<Group> connect_gloo(const Rendezvous& rendezvous, int rank, int size) {
  try {
    return std::make_unique<GlooGroup>(rendezvous, rank, size);
  } catch (const std::exception& error) {
    throw PeerLost(
        "the {} ranks could not meet at {}:{} ({}); check that all were started with this address, and that the port "
        "is free and open",
        size, rendezvous.host, rendezvous.port, first_line(error));
  }
}

}  // namespace shardtune::comm

#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "comm/device_links.h"

namespace shardtune::comm {
namespace {

constexpr auto kWatchInterval = std::chrono::milliseconds(200);
constexpr auto kStuckAfter = std::chrono::seconds(10);

void check(ncclResult_t status) {
  if (status == ncclSuccess) return;
  if (status == ncclRemoteError) throw PeerLost("NCCL lost a rank: {}", ncclGetLastError(nullptr));
  throw RunError("NCCL failed: {}. {}; each rank needs a GPU of its own, and NCCL_DEBUG=INFO says more",
                 ncclGetErrorString(status), ncclGetLastError(nullptr));
}

// Sends and receives, as over Gloo, so that sums keep their owners and their order.
class NcclLinks final : public DeviceLinks {
 public:
  explicit NcclLinks(Group& hosts) : DeviceLinks(hosts) {
    ncclUniqueId id{};
    if (rank() == 0) check(ncclGetUniqueId(&id));
    check(ncclCommInitRank(&communicator_, size(), hosts.gather(id).front(), rank()));
    // NCCL does not report a rank that dies on the same host. Each rank watches the next, and so all leave in turn.
    lookout_ =
        std::jthread([this](const std::stop_token& stop) { is_cut_off_ = await_loss((rank() + 1) % size(), stop); });
    watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }
  NcclLinks(const NcclLinks&) = delete;
  NcclLinks& operator=(const NcclLinks&) = delete;

  // The kernels have finished their streams by now. Unlike ncclCommDestroy, this waits for no other rank.
  ~NcclLinks() override {
    watchdog_ = {};
    if (failure_ == ncclSuccess) ncclCommAbort(communicator_);
  }

  // After a failure the device holds rubbish, and the step's exchange of its norm is where that must stop it.
  Event exchange(const std::function<Exchange(int peer)>& with) override {
    check_links();
    return DeviceLinks::exchange(with);
  }

  void exchange_on_device(const std::function<Exchange(int peer)>& with) override {
    const std::scoped_lock lock(mutex_);
    check_links();
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
    check(ncclGroupStart());
    for (int peer = 0; peer < size(); ++peer) {
      const auto [send, receive] = peer == rank() ? Exchange{} : with(peer);
      if (!send.empty()) check(ncclSend(send.data(), send.size(), ncclUint8, peer, communicator_, stream));
      if (!receive.empty()) check(ncclRecv(receive.data(), receive.size(), ncclUint8, peer, communicator_, stream));
    }
    check(ncclGroupEnd());
  }

 private:
  void check_links() const {
    if (failure_ != ncclSuccess) throw PeerLost("NCCL lost a rank: {}", ncclGetErrorString(failure_));
  }

  // A kernel that waits for a lost rank ends only if its communicator is aborted.
  void watch(const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kWatchInterval)) {
      ncclResult_t status = ncclRemoteError;
      if (!is_cut_off_) ncclCommGetAsyncError(communicator_, &status);
      if (status == ncclSuccess) continue;
      failure_ = status;
      // Aborting frees what a call under way still uses, so one that is stuck leaves no other way out.
      const std::unique_lock lock(mutex_, kStuckAfter);
      if (!lock) {
        log::warn("NCCL lost a rank and does not return, so rank {} ends here", rank());
        std::_Exit(1);
      }
      ncclCommAbort(communicator_);
      return;
    }
  }

  std::timed_mutex mutex_;
  ncclComm_t communicator_ = nullptr;
  std::atomic<ncclResult_t> failure_ = ncclSuccess;
  std::atomic<bool> is_cut_off_ = false;
  std::jthread lookout_;
  std::jthread watchdog_;
};

std::unique_ptr<Group> with_nccl_links(Group& hosts) { return std::make_unique<NcclLinks>(hosts); }

}  // namespace

const LinkDevices shardtune_nccl_links = with_nccl_links;

}  // namespace shardtune::comm

#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>

#include "comm/device_links.h"

namespace shardtune::comm {
namespace {

constexpr auto kWatchInterval = std::chrono::milliseconds(200);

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

  void abandon(const std::string& reason) override {
    DeviceLinks::abandon(reason);
    is_abandoned_ = true;
  }

 private:
  void check_links() const {
    if (failure_ != ncclSuccess) throw PeerLost("NCCL lost a rank: {}", ncclGetErrorString(failure_));
  }

  // A kernel that waits for a lost rank ends only if its communicator is aborted.
  void watch(const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kWatchInterval)) {
      const std::scoped_lock lock(mutex_);
      ncclResult_t status = ncclRemoteError;
      if (!is_abandoned_) ncclCommGetAsyncError(communicator_, &status);
      if (status == ncclSuccess) continue;
      failure_ = status;
      ncclCommAbort(communicator_);
      return;
    }
  }

  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;
  std::atomic<ncclResult_t> failure_ = ncclSuccess;
  std::atomic<bool> is_abandoned_ = false;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Group> with_device_links(Group& hosts) { return std::make_unique<NcclLinks>(hosts); }

}  // namespace shardtune::comm

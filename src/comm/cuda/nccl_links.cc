// Takes no configuration struct of NCCL's, whose layout changes with the version that PyTorch brings.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "comm/device_links.h"
#include "ops/gpu.h"
#include "ops/gpu/driver.h"
#include "ops/gpu/errors.h"
#include "ops/gpu/progress.h"

namespace shardtune::comm {
namespace {

namespace gpu = ops::gpu;

constexpr auto kAbortTime = std::chrono::seconds(2);

// A collective's kernel holds its share of the GPU until its peers' kernels run, so two communicators deadlock if two
// GPUs start them in different orders. With this, NCCL starts them in the order of the host's calls, and still lets
// them overlap. It is set as the library loads, before any thread could be reading the environment.
[[maybe_unused]] const int launch_in_order = setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite=*/0);

void check_nccl(ncclResult_t status) {
  if (status == ncclSuccess) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  if (status == ncclRemoteError) throw PeerLost("NCCL lost a rank: {}", detail.substr(0, detail.find('\n')));
  gpu::throw_library_error(fmt::format("NCCL: {}: {}", ncclGetErrorString(status), detail));
}

// With a thread still in NCCL, the exit handlers of CUDA and libtorch could crash or hang, and so lose the process's
// status. They were registered earlier, so this one comes first.
void skip_clean_up_at_exit() {
  on_exit(
      [](int status, void* /*unused*/) {
        std::fflush(nullptr);
        _exit(status);
      },
      nullptr);
}

ncclDataType_t nccl_type(Element type) { return type == Element::kF32 ? ncclFloat32 : ncclBfloat16; }
size_t count_in(std::span<const std::byte> values, Element type) {
  return values.size() / (type == Element::kF32 ? 4 : 2);
}

struct Communicator {
  std::array<int, 3> members;  // The first, the stride and how many.
  ncclComm_t handle = nullptr;
  bool is_lent = true;
};

class NcclLinks final : public DeviceLinks {
 public:
  explicit NcclLinks(Group& hosts) : hosts_(hosts) {}
  NcclLinks(const NcclLinks&) = delete;
  NcclLinks& operator=(const NcclLinks&) = delete;
  ~NcclLinks() override { abort(); }

  int rank() const override { return hosts_.rank(); }
  int size() const override { return hosts_.size(); }

  Event exchange(const std::function<Exchange(int peer)>& with) override {
    return Event([event = hosts_.exchange(with)]() mutable {
      const gpu::BlockingCall waiting(gpu::BlockingCall::Awaits::kRanks);
      event.wait();
    });
  }

  void abandon(const std::string& reason) override { dynamic_cast<AbandonableGroup&>(hosts_).abandon(reason); }

  std::unique_ptr<DeviceCollectives> device_collectives(int first, int stride, int count) override {
    const std::array members = {first, stride, count};
    Communicator* communicator = borrow(members);
    // Each has an id of its own, since a parent to split from would only take memory.
    ncclUniqueId id{};
    if (communicator == nullptr && rank() == first) call([&] { return ncclGetUniqueId(&id); });
    id = gather(id)[first];
    if (communicator == nullptr) {
      ncclComm_t handle = nullptr;
      call([&] { return ncclCommInitRank(&handle, count, id, (rank() - first) / stride); });
      const std::scoped_lock lock(list_mutex_);
      communicator = &communicators_.emplace_back(Communicator{members, handle});
    }
    return std::make_unique<Collectives>(*this, *communicator);
  }

  void check() override {
    const std::scoped_lock lock(list_mutex_);
    if (is_aborted_) return;
    for (const Communicator& communicator : communicators_) {
      ncclResult_t status = ncclSuccess;
      check_nccl(ncclCommGetAsyncError(communicator.handle, &status));
      if (status != ncclInProgress) check_nccl(status);
    }
  }

  void abort() override {
    if (is_aborted_.exchange(true)) return;
    const auto deadline = std::chrono::steady_clock::now() + kAbortTime;
    // Aborting frees what a call under way still uses, so if one is stuck only the end of the process will do.
    const std::unique_lock no_calls(call_mutex_, deadline);
    if (!no_calls) return skip_clean_up_at_exit();
    const std::scoped_lock lock(list_mutex_);
    // All at once: an abort waits for the whole GPU, and so for the other communicators' kernels.
    std::vector<std::future<void>> aborts;
    for (const Communicator& communicator : communicators_) {
      std::packaged_task<void()> task([handle = communicator.handle] {
        gpu::driver::make_current(ops::selected_gpu().value_or(0));
        ncclCommAbort(handle);
      });
      aborts.push_back(task.get_future());
      std::thread(std::move(task)).detach();
    }
    const auto is_late = [&](const std::future<void>& aborted) {
      return aborted.wait_until(deadline) != std::future_status::ready;
    };
    if (std::ranges::any_of(aborts, is_late)) skip_clean_up_at_exit();
  }

 private:
  class Collectives final : public DeviceCollectives {
   public:
    Collectives(NcclLinks& links, Communicator& communicator) : links_(links), communicator_(communicator) {}
    Collectives(const Collectives&) = delete;
    Collectives& operator=(const Collectives&) = delete;
    ~Collectives() override {
      const std::scoped_lock lock(links_.list_mutex_);
      communicator_.is_lent = false;
    }

    void all_gather(std::span<const std::byte> own, std::span<std::byte> whole) override {
      expect(whole.size() == own.size() * members(), "an equal shard for each member");
      launch(ncclAllGather, own.data(), whole.data(), own.size(), ncclUint8);
    }

    void reduce_scatter(std::span<const std::byte> whole, std::span<std::byte> own, Element type) override {
      expect(whole.size() == own.size() * members(), "an equal shard for each member");
      launch(ncclReduceScatter, whole.data(), own.data(), count_in(own, type), nccl_type(type), ncclSum);
    }

    void all_reduce(std::span<std::byte> values, Element type) override {
      launch(ncclAllReduce, values.data(), values.data(), count_in(values, type), nccl_type(type), ncclSum);
    }

    // As one group, since a send on its own would hold up the receive that its peer waits for.
    void send_and_receive(int to, std::span<const std::byte> sent, int from, std::span<std::byte> received) override {
      launch([&](ncclComm_t handle, cudaStream_t stream) {
        ncclResult_t status = ncclGroupStart();
        if (status != ncclSuccess) return status;
        if (!sent.empty()) status = ncclSend(sent.data(), sent.size(), ncclUint8, to, handle, stream);
        if (!received.empty() && status == ncclSuccess)
          status = ncclRecv(received.data(), received.size(), ncclUint8, from, handle, stream);
        const ncclResult_t ended = ncclGroupEnd();
        return status == ncclSuccess ? ended : status;
      });
    }

   private:
    size_t members() const { return communicator_.members.back(); }

    template <typename Collective, typename... Arguments>
    void launch(const Collective& collective, Arguments... arguments) {
      const gpu::BlockingCall recording(gpu::BlockingCall::Awaits::kRanks);
      auto* const stream = static_cast<cudaStream_t>(gpu::driver::current_stream());
      gpu::watch_collective(
          [&] { links_.call([&] { return collective(arguments..., communicator_.handle, stream); }); });
    }

    NcclLinks& links_;
    Communicator& communicator_;
  };

  // Every rank makes and drops its stores in the same order, so all members find a spare communicator or none does.
  Communicator* borrow(const std::array<int, 3>& members) {
    const std::scoped_lock lock(list_mutex_);
    for (Communicator& communicator : communicators_) {
      if (communicator.members == members && !std::exchange(communicator.is_lent, true)) return &communicator;
    }
    return nullptr;
  }

  // A communicator's start and its first collectives wait for the peers on the host, as NCCL connects them.
  template <typename Call>
  void call(const Call& nccl) {
    const gpu::BlockingCall waiting(gpu::BlockingCall::Awaits::kRanks);
    const std::scoped_lock lock(call_mutex_);
    if (is_aborted_) throw PeerLost("NCCL was aborted");
    check_nccl(nccl());
  }

  Group& hosts_;
  std::atomic<bool> is_aborted_ = false;
  std::timed_mutex call_mutex_;
  std::mutex list_mutex_;
  std::list<Communicator> communicators_;
};

std::unique_ptr<DeviceLinks> with_nccl_links(Group& hosts) { return std::make_unique<NcclLinks>(hosts); }

}  // namespace

const LinkDevices shardtune_nccl_links = with_nccl_links;

}  // namespace shardtune::comm

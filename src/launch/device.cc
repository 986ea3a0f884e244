#include "launch/device.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/libraries.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/torch_library.h"
#include "comm/device_links.h"
#include "ops/gpu.h"

namespace shardtune::launch {
namespace {

using recipe::Device;

// Whatever the launcher, the ranks of a host take its GPUs in their order.
int rank_on_host(comm::Group& group) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const auto hosts = group.gather(host);
  return static_cast<int>(std::count(hosts.begin(), hosts.begin() + group.rank(), host));
}

// The CPU may be a hundred times slower, so a GPU that is there is never passed over in silence.
Device automatic_device() {
  try {
    const ops::Gpus& gpus = ops::find_gpus();
    if (gpus.count > 0) return Device::kCuda;
    static std::once_flag once;
    if (torch_library::has_nvidia_driver())
      std::call_once(once, [&] { log::warn("computing on the CPU, as {}", gpus.why_none); });
    return Device::kCpu;
  } catch (const InputError& error) {
    throw InputError("cannot use the GPU, as {}; or compute on one CPU rank with device=cpu", error.what());
  }
}

// One rank on the CPU calls no libtorch, so it can go on.
void warn_of_other_pytorch() {
  try {
    if (libraries::is_wheel()) libraries::package_folder("torch");
  } catch (const InputError& error) {
    log::warn("only one rank on the CPU can work, as {}", error.what());
  }
}

}  // namespace

Device resolve_device(const std::optional<Device>& given) {
  const Device device = given ? *given : automatic_device();
  static std::once_flag once;
  std::call_once(once, warn_of_other_pytorch);
  return device;
}

void require_device(const std::optional<Device>& device, const Launch& launch) {
  if (resolve_device(device) == Device::kCpu) return;
  const ops::Gpus& gpus = ops::find_gpus();
  if (gpus.count == 0) throw InputError("device is cuda, but {}; to compute on the CPU, use device=cpu", gpus.why_none);
  const int ranks = launch.may_see_own_gpu_alone && gpus.count == 1 ? 1 : launch.local_ranks / launch.local_replicas;
  if (ranks <= gpus.count) return;
  throw InputError("this host has {} for {}, each of which needs its own; start at most {} on it, or use device=cpu",
                   counted(gpus.count, "GPU"), counted(ranks, "rank"), gpus.count);
}

void on_own_device(Device device, const Launch& launch, comm::Group& group,
                   const std::function<void(comm::Group&)>& work) {
  if (device != Device::kCuda) return work(group);
  // A rank that follows another host's plan may have none.
  require_device(device);
  ops::select_gpu((launch.first_gpu + rank_on_host(group)) % ops::find_gpus().count);
  if (group.size() == 1) return work(group);
  work(*comm::with_device_links(group));
}

}  // namespace shardtune::launch

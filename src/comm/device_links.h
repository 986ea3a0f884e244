#pragma once

#include <memory>

#include "comm/gloo_group.h"

namespace shardtune::comm {

// The ranks of `hosts`, which still carries host memory, with links between their GPUs too. Every rank calls it, with
// its GPU already the current one. The links are NCCL's, or those of the tests' stand-in.
std::unique_ptr<Group> with_device_links(Group& hosts);

using LinkDevices = decltype(&with_device_links);
extern "C" const LinkDevices shardtune_nccl_links;  // In libshardtune_cuda.so.

// What those definitions share.
class DeviceLinks : public AbandonableGroup {
 public:
  explicit DeviceLinks(Group& hosts) : hosts_(hosts) {}

  int rank() const override { return hosts_.rank(); }
  int size() const override { return hosts_.size(); }
  Event exchange(const std::function<Exchange(int peer)>& with) override { return hosts_.exchange(with); }
  bool reaches_devices() const override { return true; }
  void abandon(const std::string& reason) override { dynamic_cast<AbandonableGroup&>(hosts_).abandon(reason); }
  bool await_loss(int peer, const std::stop_token& stop) final {
    return dynamic_cast<AbandonableGroup&>(hosts_).await_loss(peer, stop);
  }

 private:
  Group& hosts_;
};

}  // namespace shardtune::comm

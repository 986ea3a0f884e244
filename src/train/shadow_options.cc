#include "train/shadow_options.h"

#include <algorithm>

#include "base/json.h"

namespace shardtune::training {
namespace {

// A keeper that is wrongly given up has to be seeded again, which is slow just when the host is.
constexpr comm::Duration kLeastPatienceWithKeeper = std::chrono::seconds(5);

}  // namespace

shadow::KeeperAddress start_keeper(const recipe::Recipe& recipe, const launch::Launch& launch,
                                   shadow::KeeperProcess& own) {
  const recipe::FaultToleranceOptions& options = recipe.fault_tolerance;
  if (!launch.is_restarted() || !options.shadow.value_or(true) || options.is_replica()) return {};
  return {launch.has_elastic_agent ? shadow::start_keeper_beside_agent() : own.start(),
          std::max(launch.longest_silence.value_or(comm::Duration()), kLeastPatienceWithKeeper)};
}

std::optional<shadow::ShadowOptions> shadow_options(const PreparedRun& run, const launch::Launch& launch) {
  const planning::Plan& plan = run.plan;
  const shadow::Survey& survey = run.shadows;
  if (plan.shadow == planning::Shadow::kNone ? !survey.has_history : !survey.has_keepers) return std::nullopt;
  const auto own_address = [place = launch.rendezvous]() -> std::string {
    return place.single_host ? comm::kLoopback : comm::own_address_beside({place.host, place.port});
  };
  // The keeper may have another working folder.
  const fs::path folder = plan.shadow == planning::Shadow::kDisk ? fs::absolute(plan.layout.offload_dir) : fs::path();
  return shadow::ShadowOptions{.keeper = survey.address,
                               .own_address = own_address,
                               .folder = folder,
                               .run = run.fingerprint.to_json().dump(),
                               .optimizer = plan.optimizer,
                               .portable = plan.arithmetic.kernels == recipe::KernelChoice::kPortable};
}

}  // namespace shardtune::training

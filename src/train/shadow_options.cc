#include "train/shadow_options.h"

#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "train/run_ending.h"

namespace shardtune::training {
namespace {

// A keeper that is wrongly given up has to be seeded again, which is slow just when the host is.
constexpr comm::Duration kLeastPatienceWithKeeper = std::chrono::seconds(5);

// What the plan leaves for this host's keeper, of the memory of each of its ranks.
int64_t room_for_keeper(const PreparedRun& run) {
  const int64_t limit = run.machine.gpu ? planning::usual_memory_limit(run.machine.local_ranks, run.shadows.kept_bytes)
                                        : run.plan.layout.memory_limit;
  return limit - (run.footprint.peak_host_bytes() - run.footprint.shadow_on_host);
}

// The plan counts one shadow for each rank. But after a loss a keeper may hold the state of many more, and one that
// follows a host with more ranks than its own always does. Returns whether this host's keeps the new ones on disk.
bool make_room(const PreparedRun& run, const launch::Launch& launch, const fs::path& folder, comm::Group& group) {
  const shadow::Survey& survey = run.shadows;
  const int64_t room = room_for_keeper(run) * std::max<int64_t>(survey.ranks_here, launch.own_ranks);
  const bool is_in_memory = run.plan.shadow == planning::Shadow::kMemory;
  const bool is_in_the_way = survey.kept_bytes > (is_in_memory ? std::max<int64_t>(room, 0) : 0);
  if (survey.recovery && anyone(group, is_in_the_way)) {
    log::info("moving the shadows to disk, since the ranks need their memory");
    const std::string failure = shadow::move_shadows_to_disk(survey.address, is_in_the_way ? folder : "", group);
    if (!failure.empty()) log::warn("the shadows stay in memory, which may run out: {}", failure);
  }
  const bool is_overloaded =
      is_in_memory && survey.ranks_kept > survey.ranks_here && survey.ranks_kept * run.footprint.shadow_on_host > room;
  if (anyone(group, is_overloaded)) {
    log::warn(
        "a host has too little memory for the shadows of one with more ranks, and keeps them in parallel.offload_dir; "
        "if that is slow, give the hosts the same --nproc");
  }
  return is_overloaded || run.plan.shadow == planning::Shadow::kDisk;
}

}  // namespace

shadow::KeeperAddress start_keeper(const recipe::Recipe& recipe, const launch::Launch& launch,
                                   shadow::KeeperProcess& own) {
  const recipe::FaultToleranceOptions& options = recipe.fault_tolerance;
  if (!launch.is_restarted() || !options.shadow.value_or(true) || options.is_replica()) return {};
  return {launch.has_elastic_agent ? shadow::start_keeper_beside_agent(planning::output_folder(recipe)) : own.start(),
          std::max(launch.longest_silence.value_or(comm::Duration()), kLeastPatienceWithKeeper)};
}

std::optional<shadow::ShadowOptions> arrange_shadows(const PreparedRun& run, const launch::Launch& launch,
                                                     comm::Group& group) {
  const planning::Plan& plan = run.plan;
  const shadow::Survey& survey = run.shadows;
  if (plan.shadow == planning::Shadow::kNone ? !survey.has_history : !survey.has_keepers) return std::nullopt;
  const auto own_address = [place = launch.rendezvous]() -> std::string {
    return place.single_host ? comm::kLoopback : comm::own_address_beside({place.host, place.port});
  };
  // The keeper may have another working folder.
  const fs::path folder = fs::absolute(plan.layout.offload_dir);
  return shadow::ShadowOptions{.keeper = survey.address,
                               .own_address = own_address,
                               .folder = make_room(run, launch, folder, group) ? folder : fs::path(),
                               .run = run.fingerprint.to_json().dump(),
                               .optimizer = plan.optimizer,
                               .portable = plan.arithmetic.kernels == recipe::KernelChoice::kPortable};
}

}  // namespace shardtune::training

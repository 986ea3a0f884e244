#include "train/replica_settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/environment.h"
#include "base/log.h"
#include "base/user_secret.h"
#include "launch/device.h"
#include "launch/stop_request.h"
#include "quorum/fault_injector.h"
#include "quorum/transfers.h"

namespace shardtune::training {
namespace {

// Keys that a run may change when it resumes, but in which replicas must agree. Only the tuned kernels' norm
// and update give the same bits on every CPU.
constexpr std::array<std::string_view, 5> kSharedKeys = {"train.kernels", "train.exact", "parallel.gather_dtype",
                                                         "parallel.reduce_dtype", "fault_tolerance.min_replicas"};
// Under train.exact they must also form the same micro-batches.
constexpr std::array<std::string_view, 2> kSharedIfExact = {"train.micro_batch_tokens", "train.share_prefixes"};

bool is_path(std::string_view key) {
  return key == "revision" || std::ranges::count(run::kDataPathKeys, key) > 0 ||
         std::ranges::count(run::kModelPathKeys, key) > 0 || std::ranges::count(run::kTeacherPathKeys, key) > 0;
}

quorum::JobSettings job_settings(const PreparedRun& run, const quorum::ShardMap& map) {
  const std::vector<recipe::KeyValue> entries = recipe::key_values(planning::as_recipe(run.plan));
  quorum::JobSettings settings;
  for (const recipe::KeyValue& entry : entries) {
    const bool matters = entry.may_change ? std::ranges::count(kSharedKeys, entry.key) > 0 : !is_path(entry.key);
    if (matters && entry.key != "train.eval_every") settings.push_back({entry.key, entry.value});
  }
  for (const recipe::KeyValue& entry : entries) {
    if (run.plan.arithmetic.exact && std::ranges::count(kSharedIfExact, entry.key) > 0)
      settings.push_back({entry.key, entry.value});
  }
  // A GPU's update rounds otherwise than the host's.
  const bool updates_on_gpu = run.plan.arithmetic.on_gpu() && run.plan.layout.offload == shard::Offload::kNone;
  settings.insert(settings.end(),
                  {{"its update (see device and parallel.offload) on", updates_on_gpu ? "a GPU" : "the host"},
                   {"samples in data.train or data.validation", run.fingerprint.data, /*is_digest=*/true},
                   {"weights in `model` or lora.init", run.fingerprint.model, /*is_digest=*/true},
                   {"a step count of", std::to_string(run.plan.length.steps)},
                   {"trained tensors", map.digest_of_parameters(), /*is_digest=*/true}});
  if (!run.fingerprint.teacher.empty())
    settings.push_back({"weights in objective.teacher", run.fingerprint.teacher, /*is_digest=*/true});
  return settings;
}

int manager_port() {
  const std::string text = environment_variable("TORCHFT_MANAGER_PORT").value_or("0");
  if (const std::optional<comm::Address> address = comm::Address::parse("any:" + text)) return address->port;
  throw InputError("the environment variable TORCHFT_MANAGER_PORT is \"{}\"; it must be a port, or unset", text);
}

comm::Address lighthouse_of(const recipe::FaultToleranceOptions& options) {
  return comm::Address::parse(options.lighthouse).value_or(comm::Address());
}

std::string automatic_name(const fs::path& output) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}/{}", host.data(),
                     (fs::absolute(output) / "").lexically_normal().parent_path().filename().string());
}

// Ids travel as UTF-8, which a path need not be, and are shown to people.
std::string printable(std::string name) {
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return name;
}

}  // namespace

recipe::Recipe with_replica_settings(recipe::Recipe recipe) {
  recipe::FaultToleranceOptions& options = recipe.fault_tolerance;
  if (const std::optional<std::string> given = environment_variable("TORCHFT_LIGHTHOUSE");
      given && !options.is_replica()) {
    options.lighthouse = *given;
    if (lighthouse_of(options).port == 0) {
      throw InputError("the environment variable TORCHFT_LIGHTHOUSE is \"{}\"; it must be http://HOST:PORT, or unset",
                       *given);
    }
  }
  if (!options.is_replica()) return recipe;
  if (options.replica.empty()) options.replica = environment_variable("REPLICA_GROUP_ID").value_or("");
  if (!recipe.output && !options.replica.empty())
    recipe.output = planning::output_folder(recipe).string() + "-" + options.replica;
  return recipe;
}

void check_replica_settings(const recipe::Recipe& recipe, const launch::Launch& launch) {
  const recipe::FaultToleranceOptions& options = recipe.fault_tolerance;
  const optim::OptimizerOptions& optimizer = recipe.optimizer;
  const recipe::Recipe usual;
  const auto warn_if = [](bool is_idle, const char* key, const char* needed) {
    if (is_idle) log::warn("{} has no effect without {}", key, needed);
  };
  const bool syncs_each_step = optimizer.sync == optim::Sync::kEveryStep;
  warn_if(syncs_each_step && optimizer.sync_every != usual.optimizer.sync_every, "optimizer.sync_every",
          "optimizer.sync=local_sgd or diloco");
  if (optimizer.sync != optim::Sync::kDiLoCo) {
    warn_if(optimizer.outer_lr != usual.optimizer.outer_lr, "optimizer.outer_lr", "optimizer.sync=diloco");
    warn_if(optimizer.outer_momentum != usual.optimizer.outer_momentum, "optimizer.outer_momentum",
            "optimizer.sync=diloco");
  }
  warn_if(options.gpu_timeout_ms != usual.fault_tolerance.gpu_timeout_ms &&
              launch::resolve_device(recipe.device) != recipe::Device::kCuda,
          "fault_tolerance.gpu_timeout", "device=cuda");
  // Their mistakes should show before the model loads.
  const quorum::FaultInjector faults(0);
  if (options.is_replica()) {
    manager_port();
    user_secret();
    comm::own_address_beside(lighthouse_of(options));
    return;
  }

  if (!syncs_each_step) {
    throw InputError(
        "optimizer.sync concerns replicas under a lighthouse; set fault_tolerance.lighthouse, add --local-replicas N, "
        "or set optimizer.sync=every_step");
  }
  const char* const lighthouse = "fault_tolerance.lighthouse";
  warn_if(!options.replica.empty(), "fault_tolerance.replica", lighthouse);
  warn_if(options.min_replicas != usual.fault_tolerance.min_replicas, "fault_tolerance.min_replicas", lighthouse);
  warn_if(options.give_up_ms != usual.fault_tolerance.give_up_ms && !launch.seat, "fault_tolerance.give_up",
          "fault_tolerance.lighthouse, or --nnodes and --max-restarts");
  const bool is_watched = launch.ranks > 1 || launch.max_restarts > 0;
  warn_if(options.replica_timeout_ms() != usual.fault_tolerance.replica_timeout_ms() && !is_watched,
          "fault_tolerance.timeout", "several ranks, fault_tolerance.lighthouse or --max-restarts");
  warn_if(options.shadow.value_or(false) && !launch.is_restarted(), "fault_tolerance.shadow",
          "--max-restarts, ours or torchrun's");
}

// Muon's update has matmuls, and a replica with fewer ranks has more threads for each. Where ATen does part of a pass,
// that would be left with one thread, which costs more than a difference in rounding does.
bool needs_same_matmuls_as_peers(const PreparedRun& run) {
  const planning::Plan& plan = run.plan;
  const auto uses_aten = [](const model::Architecture& model) {
    const model::Cost cost = model.cost(1);
    return cost.autograd > 0 || cost.cpu_scratch_with_dropout > 0;
  };
  // Replicas that train apart get their common weights from the outer step, which has no matmul.
  return plan.fault_tolerance.is_replica() && plan.optimizer.name == optim::Optimizer::kMuon &&
         plan.optimizer.sync == optim::Sync::kEveryStep && !plan.arithmetic.on_gpu() &&
         plan.arithmetic.kernels == recipe::KernelChoice::kTuned && !uses_aten(run.files.architecture) &&
         !(plan.second && uses_aten(plan.second->architecture));
}

quorum::ReplicaOptions replica_options(const PreparedRun& run, const shard::ShardedStore& store) {
  const recipe::FaultToleranceOptions& options = run.plan.fault_tolerance;
  const quorum::ShardMap map = quorum::map_of(store, run.machine.ranks);
  return {.lighthouse = lighthouse_of(options),
          .name = printable(options.replica.empty() ? automatic_name(run.output()) : options.replica),
          .port = manager_port(),
          .secret = quorum::Secret(user_secret()),
          .timeout = quorum::Duration(options.replica_timeout_ms()),
          .give_up = quorum::Duration(options.give_up_ms),
          .overlap = run.plan.layout.overlap,
          .settings = job_settings(run, map),
          .rules = {.steps = run.plan.length.steps,
                    .min_replicas = options.min_replicas,
                    .trains_apart = run.plan.optimizer.sync != optim::Sync::kEveryStep},
          .map = map,
          .wants_to_stop = launch::stop_requested};
}

}  // namespace shardtune::training

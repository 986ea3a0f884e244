#include "launch/launch.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"

namespace shardtune::launch {
namespace {

constexpr int kDefaultPort = 29500;

std::optional<int> number_in(const char* variable) {
  const std::optional<std::string> text = environment_variable(variable);
  if (!text) return std::nullopt;
  int number = -1;
  const char* const end = text->data() + text->size();
  if (std::from_chars(text->data(), end, number).ptr != end || number < 0) {
    throw InputError("the environment variable {} is \"{}\"; it must be a whole number, or unset", variable, *text);
  }
  return number;
}

// What another launcher says of this process.
struct Given {
  std::string launcher;
  int rank = 0;
  int ranks = 1;
  std::optional<int> local_ranks;
  std::optional<std::string> first_host;
  int port = kDefaultPort;
};

// The script of a batch job, and an interactive shell, have a task's variables without being one of its tasks.
bool is_slurm_task() {
  const std::optional<std::string> step = environment_variable("SLURM_STEP_ID");
  constexpr uint64_t kFirstSpecialStep = 0xfffffff0;
  if (step) return std::strtoull(step->c_str(), nullptr, 10) < kFirstSpecialStep;
  return environment_variable("ENVIRONMENT") != "BATCH";
}

std::optional<Given> from_slurm() {
  const std::optional<int> rank = number_in("SLURM_PROCID");
  if (!rank || !is_slurm_task()) return std::nullopt;
  // A step may use only some of its job's tasks and nodes.
  const auto of_step = [](const char* step, const char* job) { return environment_variable(step) ? step : job; };
  Given given{"srun", *rank, number_in(of_step("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")).value_or(1)};
  if (const auto tasks = environment_variable(of_step("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"))) {
    given.local_ranks = std::max(slurm_tasks_on_node(*tasks, number_in("SLURM_NODEID").value_or(0)), 1);
  } else {
    given.local_ranks = number_in(of_step("SLURM_STEP_NUM_NODES", "SLURM_NNODES")) == 1
                            ? given.ranks
                            : number_in("SLURM_NTASKS_PER_NODE");
  }
  if (const auto hosts = environment_variable(of_step("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")))
    given.first_host = first_slurm_host(*hosts);
  // Jobs that share a node must not meet each other. These ports lie below those that the system hands out.
  given.port = 20000 + number_in("SLURM_JOB_ID").value_or(0) % 10000;
  return given;
}

// Innermost first: torchrun and mpirun are often started inside a Slurm job.
std::optional<Given> from_environment() {
  if (const auto ranks = number_in("WORLD_SIZE"); ranks && environment_variable("RANK")) {
    return Given{"torchrun", number_in("RANK").value_or(0), *ranks, number_in("LOCAL_WORLD_SIZE")};
  }
  if (const auto ranks = number_in("OMPI_COMM_WORLD_SIZE")) {
    return Given{"mpirun", number_in("OMPI_COMM_WORLD_RANK").value_or(0), *ranks,
                 number_in("OMPI_COMM_WORLD_LOCAL_SIZE")};
  }
  return from_slurm();
}

Launch as_given(const Given& given, const LaunchFlags& flags) {
  if (given.rank >= given.ranks) {
    throw InputError("{} gives this process the rank {} of {}; ranks count from 0", given.launcher, given.rank,
                     given.ranks);
  }
  std::optional<std::string> host = flags.master_address ? flags.master_address : environment_variable("MASTER_ADDR");
  if (!host) host = given.first_host;
  const bool single_host = given.local_ranks == given.ranks ||
                           (host && (comm::is_loopback(*host) || host == "localhost") && !given.local_ranks);
  if (!host && !single_host) {
    throw InputError("{} started ranks on several hosts; name the host of rank 0 with --master-addr", given.launcher);
  }
  const int port = flags.master_port.value_or(number_in("MASTER_PORT").value_or(given.port));
  if (port == 0 || port > UINT16_MAX) throw InputError("MASTER_PORT is {}; it must be from 1 to {}", port, UINT16_MAX);
  const bool served =
      environment_variable("TORCHELASTIC_USE_AGENT_STORE") == "True" && !flags.master_address && !flags.master_port;
  return {.ranks = given.ranks,
          .first_rank = given.rank,
          .local_ranks = single_host ? given.ranks : std::max(given.local_ranks.value_or(1), 1),
          .rendezvous = {.host = single_host && !served ? comm::kLoopback : host.value_or(comm::kLoopback),
                         .port = static_cast<uint16_t>(port),
                         .single_host = single_host,
                         .served_by_launcher = served},
          .may_see_own_gpu_alone = std::string_view(given.launcher) == "srun"};
}

Launch as_flagged(const LaunchFlags& flags) {
  const int local = flags.ranks_per_host.value_or(1);
  const int hosts = flags.hosts.value_or(1);
  const int index = flags.host_index.value_or(0);
  if (index >= hosts) throw InputError("--node-rank is {}, but must be below --nnodes, which is {}", index, hosts);
  if (hosts > 1 && !flags.master_address) {
    throw InputError("--nnodes is {}; name the host with --node-rank 0 in --master-addr", hosts);
  }
  Launch launch{.ranks = hosts * local, .first_rank = index * local, .own_ranks = local, .local_ranks = local};
  launch.rendezvous.port = flags.master_port.value_or(hosts > 1 ? kDefaultPort : 0);
  if (hosts == 1 && flags.master_address)
    log::warn("--master-addr has no effect on one host, whose ranks meet on loopback");
  if (hosts == 1 || !flags.master_address) return launch;
  if (flags.max_restarts > 0) launch.seat = {index, hosts, flags.fewest_hosts.value_or(1)};
  launch.rendezvous.host = *flags.master_address;
  launch.rendezvous.single_host = comm::is_loopback(*flags.master_address) || flags.master_address == "localhost";
  if (!launch.rendezvous.single_host) return launch;
  // Rank 0 listens at this address alone, and all ranks share the one host.
  launch.rendezvous.host = comm::kLoopback;
  launch.local_ranks = launch.ranks;
  return launch;
}

void check_range(std::string_view name, int fewest, int most, bool restarts) {
  const std::string flag = fmt::format("{} is {}:{}", name, fewest, most);
  if (fewest < 1 || fewest > most) throw InputError("{}; write MIN:MAX, with MIN from 1 to MAX", flag);
  if (!restarts) throw InputError("{}, but only a restart shrinks a run; add --max-restarts N", flag);
}

// A rank of a local replica keeps the part of the host's cores and memory that it had at the start.
void set_ranks(Launch& launch, int count) {
  const int more = count - std::exchange(launch.own_ranks, count);
  launch.ranks += more;
  if (launch.local_replicas == 1) launch.local_ranks += more;
}

}  // namespace

Launch Launch::detect(const LaunchFlags& flags) {
  const bool flagged = flags.ranks_per_host || flags.hosts || flags.host_index;
  const std::optional<Given> given = flagged ? std::nullopt : from_environment();
  Launch launch = given && given->ranks > 1 ? as_given(*given, flags) : as_flagged(flags);
  launch.max_restarts = flags.max_restarts.value_or(0);
  launch.has_elastic_agent = given && number_in("TORCHELASTIC_MAX_RESTARTS") > 0;
  if (flags.fewest_ranks && flags.fewest_ranks != launch.own_ranks) {
    // Local replicas restart unless they are told not to.
    const bool restarts = flags.max_restarts ? launch.max_restarts > 0 : flags.local_replicas.has_value();
    check_range("--nproc", *flags.fewest_ranks, launch.own_ranks, restarts);
    launch.fewest_ranks = flags.fewest_ranks;
  }
  if (flags.fewest_hosts && flags.fewest_hosts != flags.hosts)
    check_range("--nnodes", *flags.fewest_hosts, flags.hosts.value_or(1), launch.max_restarts > 0);
  return launch;
}

void Launch::shrink(int fewer) {
  if (own_ranks - fewer >= fewest_ranks.value_or(own_ranks)) set_ranks(*this, own_ranks - fewer);
}

void Launch::stay_on(int count) {
  set_ranks(*this, count);
  fewest_ranks.reset();
}

std::string first_slurm_host(const std::string& list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    host += list.substr(i + 1, list.find_first_of(",-]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

int slurm_tasks_on_node(const std::string& list, int index) {
  for (const char* text = list.c_str(); *text != '\0';) {
    char* end = nullptr;
    const int64_t tasks = std::strtol(text, &end, 10);
    const int64_t nodes = std::string_view(end).starts_with("(x") ? std::strtol(end + 2, &end, 10) : 1;
    if (index < nodes) return static_cast<int>(tasks);
    index -= static_cast<int>(nodes);
    const size_t comma = std::string_view(end).find(',');
    if (comma == std::string_view::npos) break;
    text = end + comma + 1;
  }
  return 0;
}

}  // namespace shardtune::launch

#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "comm/rendezvous.h"

// Starts ranks, or finds those that another launcher started, has them meet and watches over them. This folder also
// knows what the host allows them: devices, memory and ulimits.
namespace shardtune::launch {

// The flags of `train`, with torchrun's meanings.
struct LaunchFlags {
  std::optional<int> ranks_per_host;
  std::optional<int> fewest_ranks;  // The MIN of --nproc MIN:MAX.
  std::optional<int> hosts;
  std::optional<int> fewest_hosts;  // The MIN of --nnodes MIN:MAX.
  std::optional<int> host_index;
  std::optional<std::string> master_address;
  std::optional<int> master_port;
  std::optional<int> max_restarts;
  std::optional<int> local_replicas;
};

class RollCall;

// One of several hosts whose launchers restart the run, and so may go on without each other (roll_call.h).
struct Seat {
  int index = 0;
  int hosts = 1;
  int fewest_hosts = 1;
};

// Which ranks this process stands for, and where it meets the rest.
struct Launch {
  // By the flags; or, without --nproc and --nnodes, by what torchrun, Open MPI or Slurm left in the environment.
  // Throws InputError.
  static Launch detect(const LaunchFlags& flags);

  // Whether this process starts every rank, and so can prepare the run for them all.
  bool starts_all() const { return own_ranks == ranks && !seat; }

  // Whether its ranks are processes of their own, which it watches.
  bool forks() const { return own_ranks > 1 || max_restarts > 0; }

  // Whether anyone starts the ranks again after a loss.
  bool is_restarted() const { return max_restarts > 0 || has_elastic_agent; }

  // For a restart: has `fewer` ranks of its own less, if `fewest_ranks` allows that.
  void shrink(int fewer);

  // Goes back to a count that it had before, for good.
  void stay_on(int count);

  int ranks = 1;
  int first_rank = 0;
  int own_ranks = 1;
  int local_ranks = 1;  // On this host, sharing its cores and memory.
  comm::Rendezvous rendezvous;
  std::optional<Seat> seat;
  RollCall* roll_call = nullptr;  // With a seat, once the launcher has come to it.

  int local_replicas = 1;  // Among which `local_ranks` are divided. They may share a GPU, as ranks of one may not.
  int first_gpu = 0;
  bool may_see_own_gpu_alone = false;  // Slurm can hide the other tasks' GPUs.

  int max_restarts = 0;
  bool has_elastic_agent = false;                            // A torchrun with --max-restarts of its own.
  std::optional<int> fewest_ranks;                           // To which a restart may shrink its own.
  std::optional<std::chrono::milliseconds> longest_silence;  // After which a rank counts as lost.
  std::string restart_cause;                                 // Empty at the first start.
};

// The first name in a Slurm list of hosts such as n[07-09,12],m1.
std::string first_slurm_host(const std::string& list);

// The tasks on node `index` by a Slurm list such as 2(x3),1; or 0 if the list is too short.
int slurm_tasks_on_node(const std::string& list, int index);

}  // namespace shardtune::launch

#pragma once

#include <optional>
#include <string>

#include "comm/rendezvous.h"

namespace shardtune::job {

// The flags of `train`, with torchrun's meanings.
struct LaunchFlags {
  std::optional<int> ranks_per_host;
  std::optional<int> hosts;
  std::optional<int> host_index;
  std::optional<std::string> master_address;
  std::optional<int> master_port;
};

// Which ranks this process stands for, and where it meets the rest.
struct Launch {
  // By the flags; or, without --nproc and --nnodes, by what torchrun, Open MPI or Slurm left in the environment.
  // Throws InputError.
  static Launch detect(const LaunchFlags& flags);

  // Whether this process starts every rank, and so can prepare the run for them all.
  bool starts_all() const { return own_ranks == ranks; }

  int ranks = 1;
  int first_rank = 0;
  int own_ranks = 1;    // With more than one, this process forks them.
  int local_ranks = 1;  // On this host, sharing its cores and memory.
  comm::Rendezvous rendezvous;
};

// The first name in a Slurm list of hosts such as n[07-09,12],m1.
std::string first_slurm_host(const std::string& list);

// The tasks on node `index` by a Slurm list such as 2(x3),1; or 0 if the list is too short.
int slurm_tasks_on_node(const std::string& list, int index);

}  // namespace shardtune::job

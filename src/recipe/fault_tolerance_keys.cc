#include "recipe/key_tables.h"

namespace shardtune::recipe {

std::vector<Key> fault_tolerance_keys() {
  return {
      key("fault_tolerance.shadow", in(&FaultToleranceOptions::shadow),
          "Whether each rank's trained weights and optimizer state are also kept outside it, on another host if there "
          "is one, so that a restart loses no step. auto keeps them if the run can restart and they fit.")
          .unset_by("auto")
          .may_change(),
      key("fault_tolerance.lighthouse", in(&FaultToleranceOptions::lighthouse),
          "The address of a lighthouse, which makes this run one replica of a fault-tolerant job. With none, "
          "TORCHFT_LIGHTHOUSE is used if it is set.")
          .unset_by("none")
          .address()
          .may_change(),
      key("fault_tolerance.replica", in(&FaultToleranceOptions::replica),
          "This replica's name in logs. auto is REPLICA_GROUP_ID, or else the names of the host and the output.")
          .unset_by("auto")
          .may_change(),
      key("fault_tolerance.min_replicas", in(&FaultToleranceOptions::min_replicas),
          "The fewest replicas that may take a step.")
          .at_least(1)
          .may_change(),
      key("fault_tolerance.timeout", in(&FaultToleranceOptions::timeout_ms),
          "How long a rank or replica may send no heartbeat before it counts as lost. auto is 60s, or 10s under a "
          "lighthouse. A slow step, save or heal never times out.")
          .unset_by("auto")
          .duration()
          .at_least(100)
          .may_change(),
      key("fault_tolerance.gpu_timeout", in(&FaultToleranceOptions::gpu_timeout_ms),
          "How long a GPU may finish no work before its rank counts as lost. Waiting for a rank that is busy does not "
          "count.")
          .duration()
          .at_least(1000)
          .may_change(),
      key("fault_tolerance.give_up", in(&FaultToleranceOptions::give_up_ms),
          "How long a replica waits for a quorum, or a restart for a missing host, before it exits 1.")
          .duration()
          .at_least(100)
          .may_change(),
  };
}

}  // namespace shardtune::recipe

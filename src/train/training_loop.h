#pragma once

#include "comm/watched_group.h"
#include "train/prepared_run.h"

namespace shardtune::training {

// One rank's whole run: load, step, validate, checkpoint and save the result. Throws Stopped, on every rank, once it
// has saved after a signal, or after waiting in vain for other replicas. A run that its caller ends early gets a result
// but stays unfinished, so that it can be both used and continued. `watched` says when one of several ranks is
// lost.
void run_training(const PreparedRun& run, const launch::Launch& launch, comm::Group& group,
                  comm::WatchedGroup* watched);

}  // namespace shardtune::training

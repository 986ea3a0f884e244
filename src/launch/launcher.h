#pragma once

#include <functional>

#include "comm/group.h"
#include "launch/launch.h"

namespace shardtune::launch {

// The threads that each of `ranks` ranks on this host gets: OMP_NUM_THREADS if set, or else its share of the cores.
int threads_per_rank(int ranks);

// A barrier before all ranks end. A rank that ended earlier would have its launcher cut off those still at work.
void leave_together(comm::Group& group);

// Runs `work` as each of the launch's own ranks and waits for them. If it forks them, they start with all that the
// caller has prepared; no kernel may have run yet, as OpenMP's threads do not survive a fork. When one fails or freezes
// the others are killed, after any time that they have asked for (regroup.h), and its error is thrown here. The ranks
// die with the caller.
void run_ranks(const Launch& given, const std::function<void(comm::Group&)>& work);

}  // namespace shardtune::launch

#pragma once

#include <functional>

#include "comm/group.h"

namespace shardtune::job {

// The threads that each of `ranks` ranks on this host gets: OMP_NUM_THREADS if set, or else its share of the cores.
int threads_per_rank(int ranks);

// Runs `work` on `ranks` ranks and waits for them. Several ranks are forked, so they start with all that the caller
// has prepared; no kernel may have run yet, as OpenMP's threads do not survive a fork. When one fails the others are
// killed, and its error is thrown here. The ranks die with the caller.
void run_ranks(int ranks, const std::function<void(comm::Group&)>& work);

}  // namespace shardtune::job

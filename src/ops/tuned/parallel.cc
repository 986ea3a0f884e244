#include "ops/tuned/parallel.h"

#include <omp.h>

#include <atomic>

namespace shardtune::ops::tuned {

int thread_count() { return omp_get_max_threads(); }
int thread_index() { return omp_get_thread_num(); }

void run_tasks(int64_t tasks, bool uneven, TaskFunction function, const void* context) {
  std::atomic<int64_t> next = 0;
#pragma omp parallel if (tasks > 1)
  {
    if (uneven) {
      for (int64_t task = next++; task < tasks; task = next++) function(context, task);
    } else {
      const int64_t threads = omp_get_num_threads();
      const int64_t end = tasks * (thread_index() + 1) / threads;
      for (int64_t task = tasks * thread_index() / threads; task < end; ++task) function(context, task);
    }
  }
}

}  // namespace shardtune::ops::tuned

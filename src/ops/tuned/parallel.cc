#include "ops/tuned/parallel.h"

#include <omp.h>

#include <atomic>

namespace shardtune::ops::tuned {
namespace {

thread_local int own_threads = 0;  // 0 leaves it to OpenMP.

}  // namespace

int thread_count() { return own_threads > 0 ? own_threads : omp_get_max_threads(); }
int thread_index() { return omp_get_thread_num(); }

void keep_own_threads() { own_threads = thread_count(); }
bool libraries_use_one_thread() { return own_threads > 0; }

void run_tasks(int64_t tasks, bool uneven, TaskFunction function, const void* context) {
  std::atomic<int64_t> next = 0;
#pragma omp parallel if (tasks > 1) num_threads(thread_count())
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

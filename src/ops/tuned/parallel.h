#pragma once

#include <algorithm>
#include <cstdint>

#include "base/quantity.h"

namespace shardtune::ops::tuned {

int thread_count();
int thread_index();

// From now on this thread's tasks keep their threads, whatever number OpenMP is given for the libraries.
void keep_own_threads();
bool libraries_use_one_thread();

using TaskFunction = void (*)(const void* context, int64_t task);
void run_tasks(int64_t tasks, bool uneven, TaskFunction function, const void* context);

// Calls body(task) for each task. Idle threads take the next one, so tasks may differ in cost.
template <typename Body>
void parallel_tasks(int64_t tasks, const Body& body, bool uneven = true) {
  run_tasks(
      tasks, uneven, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); }, &body);
}

// Calls body(begin, end) on ranges of `grain` items that cover [0, count). Each thread takes adjacent ranges, the
// same from one kernel to the next, and so finds its rows in its own cache.
template <typename Body>
void parallel_ranges(int64_t count, int64_t grain, const Body& body) {
  parallel_tasks(
      ceil_div(count, grain), [&](int64_t task) { body(task * grain, std::min(count, (task + 1) * grain)); },
      /*uneven=*/false);
}

// Enough work to be worth a call.
constexpr int64_t kElementsPerTask = 16384;

template <typename Body>
void parallel_rows(int64_t rows, int64_t cols, const Body& body) {
  parallel_ranges(rows, ceil_div(kElementsPerTask, std::max<int64_t>(cols, 1)), body);
}

}  // namespace shardtune::ops::tuned

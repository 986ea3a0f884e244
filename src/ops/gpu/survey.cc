#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <limits>

#include "base/shared_memory.h"
#include "ops/gpu.h"
#include "ops/gpu/driver.h"

namespace shardtune::ops {
namespace {

struct Answer {
  int count = 0;
  bool have_bf16 = true;
  int64_t free_bytes = std::numeric_limits<int64_t>::max();
  bool is_complete = false;
  std::array<char, 512> error{};
};

// Throws RunError with what the driver said.
template <typename Question>
Answer ask_in_a_child(const Question& question) {
  const std::shared_ptr<Answer[]> answer = share_with_children<Answer>(1);
  answer[0] = {};
  const pid_t child = fork();
  if (child < 0) throw RunError("cannot start a process to look for GPUs: {}", std::strerror(errno));
  if (child == 0) {
    try {
      question(answer[0]);
      answer[0].is_complete = true;
    } catch (const std::exception& error) {
      std::string_view(error.what()).copy(answer[0].error.data(), answer[0].error.size() - 1);
    }
    _exit(0);
  }
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  if (answer[0].is_complete) return answer[0];
  throw RunError("{}", answer[0].error[0] != 0 ? answer[0].error.data() : "the GPU's driver crashed; see nvidia-smi");
}

Gpus survey() {
  try {
    const Answer answer = ask_in_a_child([](Answer& found) {
      found.count = gpu::driver::count();
      for (int index = 0; index < found.count; ++index)
        found.have_bf16 = found.have_bf16 && gpu::driver::has_bf16(index);
    });
    return {answer.count, answer.have_bf16};
  } catch (const RunError& error) {
    return {.why_none = error.what()};
  }
}

}  // namespace

const Gpus& find_gpus() {
  static const Gpus gpus = survey();
  return gpus;
}

int64_t least_free_gpu_bytes(int first_gpus) {
  const auto question = [&](Answer& found) {
    for (int index = 0; index < first_gpus; ++index)
      found.free_bytes = std::min(found.free_bytes, gpu::driver::free_bytes(index));
  };
  return ask_in_a_child(question).free_bytes;
}

}  // namespace shardtune::ops

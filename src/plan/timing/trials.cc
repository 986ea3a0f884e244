#include "plan/timing/trials.h"

#include <fcntl.h>

#include <algorithm>
#include <thread>

#include "base/process.h"
#include "base/random.h"
#include "base/shared_memory.h"
#include "crypto/sha256.h"
#include "ops/cpu.h"
#include "ops/gpu/driver.h"
#include "plan/timing/kernel_trials.h"

namespace shardtune::timing {
namespace {

constexpr double kLongestMeasurement = 120;
constexpr double kUndisturbedShare = 0.85;
constexpr int64_t kIdleGpuBytes = int64_t{2} << 30;  // More than this process's context and a desktop take.
constexpr int kRepeats = 3;

fs::path nearest_existing(const fs::path& folder) {
  fs::path path = fs::absolute(folder);
  std::error_code unreadable;
  while (path.has_relative_path() && !fs::is_directory(path, unreadable)) path = path.parent_path();
  return path;
}

// Keeps the least of the readings of each kind, which are all of the same work.
void keep_fastest(Kind kind, double amount, double seconds, std::vector<Reading>& readings) {
  const auto earlier = std::ranges::find(readings, kind, &Reading::kind);
  if (earlier == readings.end()) return readings.push_back({kind, {{kind, amount}}, seconds});
  earlier->seconds = std::min(earlier->seconds, seconds);
}

double wall_time_of(const std::function<void()>& call) {
  const double start = wall_seconds();
  call();
  return wall_seconds() - start;
}

// In tiles as offload moves them. They are random, or a file system could compress them.
void time_files(const fs::path& folder, const Stopwatch& stopwatch, std::vector<Reading>& readings) {
  constexpr int64_t kTileBytes = 4 << 20;
  constexpr int64_t kBytes = 8 * kTileBytes;
  std::vector<uint64_t> words(kTileBytes / sizeof(uint64_t));
  for (size_t i = 0; i < words.size(); ++i) words[i] = RandomStream(0).bits(i);
  const std::span<std::byte> tile = std::as_writable_bytes(std::span(words));
  const File file = File::create_unnamed(nearest_existing(folder), "speed");
  const double deadline = wall_seconds() + 1;
  for (int64_t first = 0; first < kRepeats * kBytes && wall_seconds() < deadline; first += kBytes) {
    const auto write = [&] {
      for (int64_t at = first; at < first + kBytes; at += kTileBytes) file.write_at(at, tile);
    };
    const auto read = [&] {
      for (int64_t at = first; at < first + kBytes; at += kTileBytes) file.read_at(at, tile);
    };
    keep_fastest(kFileWrite, kBytes, stopwatch.time_once(write), readings);
    keep_fastest(kFileCopy, 2 * kBytes, stopwatch.time_once(read) + stopwatch.time_once(write), readings);
    keep_fastest(kDiskWrite, kBytes, wall_time_of([&] { file.sync(); }), readings);
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
    keep_fastest(kDiskRead, kBytes, wall_time_of(read), readings);
    crypto::Sha256 hash;
    const std::string_view text(reinterpret_cast<const char*>(tile.data()), tile.size());
    keep_fastest(kHash, kTileBytes, stopwatch.time_once([&] { hash.add(text); }), readings);
  }
}

// All of it stays until the end, since the system gives out memory that it has just got back more quickly.
void time_fresh_memory(const Stopwatch& stopwatch, std::vector<Reading>& readings) {
  constexpr int64_t kFloats = 8 << 20;
  const std::unique_ptr<ops::Kernels> kernels = ops::make_tuned_kernels();
  ops::Arena arena(*kernels);
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto touch = [&] { kernels->zero(arena.matrix(1, kFloats, ops::DType::kF32, ops::Place::kHost)); };
    keep_fastest(kFreshMemory, 4 * kFloats, stopwatch.time_once(touch), readings);
  }
}

Measurement measure_here(const Setup& setup) {
  ops::set_threads(setup.threads);
  if (setup.arithmetic.exact) ops::run_libraries_on_one_thread();
  Stopwatch stopwatch(std::min(setup.threads, ops::usable_cores()));
  std::vector<Reading> readings;
  time_files(setup.folder, stopwatch, readings);
  time_fresh_memory(stopwatch, readings);
  const planning::EngineOptions options = planning::engine_options(setup.arithmetic, {}, {});
  std::unique_ptr<ops::Kernels> kernels;
  keep_fastest(kStart, 1, wall_time_of([&] { kernels = planning::make_kernels(options, /*imaginary=*/false); }),
               readings);
  const bool shares_gpu = !kernels->is_on_host() && ops::gpu::driver::used_bytes(0) > kIdleGpuBytes;
  const double share_of_cores = time_kernels(*kernels, options.decoder, stopwatch, readings);
  return {Speeds::fit(readings), kernels->is_on_host() ? share_of_cores < kUndisturbedShare : shares_gpu};
}

}  // namespace

Measurement measure_speeds(const Setup& setup) {
  std::signal(SIGCHLD, SIG_DFL);  // Or the child's end could not be polled for.
  const auto shared = share_with_children<std::optional<Measurement>>(1);
  shared[0].reset();
  ForkedProcess child({.name = "the process that measures it"},
                      [&](const ForkedProcess& /*self*/) { shared[0] = measure_here(setup); });
  for (const double deadline = wall_seconds() + kLongestMeasurement; !child.poll();) {
    if (wall_seconds() > deadline) throw RunError("it took more than {} seconds", kLongestMeasurement);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  if (const std::optional<Measurement> measurement = shared[0]) return *measurement;
  const std::string error = child.last_words();
  throw RunError("{}", error.empty() ? child.describe_failure() : error);
}

}  // namespace shardtune::timing

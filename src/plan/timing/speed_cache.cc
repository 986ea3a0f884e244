#include "plan/timing/speed_cache.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <thread>

#include "base/environment.h"
#include "base/json.h"
#include "crypto/sha256.h"
#include "launch/free_space.h"
#include "ops/cpu.h"
#include "ops/tuned/vector_instructions.h"

namespace shardtune::timing {
namespace {

using Seconds = std::chrono::seconds;

constexpr Seconds kKeptFor = std::chrono::hours(24);
constexpr Seconds kKeptIfDisturbed = std::chrono::minutes(10);
constexpr Seconds kLongestWait{60};

struct Entry {
  Speeds speeds;
  bool is_fresh = false;
};

Seconds since_epoch(SpeedCache::Clock::time_point time) { return std::chrono::floor<Seconds>(time.time_since_epoch()); }

Speeds speeds_in(const Json& entry, const fs::path& file) {
  Speeds speeds;
  for (size_t kind = 0; kind < kKinds; ++kind) {
    const Json::json_pointer place(fmt::format("/seconds/{}", kKindNames[kind]));
    const bool is_number = entry.contains(place) && entry[place].is_number();
    speeds.seconds[kind] = is_number ? entry[place].get<double>() : -1;
    if (speeds.seconds[kind] < 0 || speeds.seconds[kind] > 1e3)
      throw InputError("{}: seconds.{} must be a number from 0 to 1000", file.string(), kKindNames[kind]);
  }
  return speeds;
}

std::optional<Entry> read_entry(const fs::path& file, SpeedCache::Clock::time_point now) {
  try {
    const Json json = read_json_object(file);
    const double age = static_cast<double>(since_epoch(now).count()) - json.at("time").get<double>();
    const Seconds lifetime = json.at("disturbed").get<bool>() ? kKeptIfDisturbed : kKeptFor;
    // One from a little later than `now` is that of a process which this one waited for.
    return Entry{speeds_in(json, file), std::abs(age) < static_cast<double>(lifetime.count())};
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void write_entry(const fs::path& file, const Measurement& measurement, SpeedCache::Clock::time_point now) {
  Json json = {{"time", since_epoch(now).count()}, {"disturbed", measurement.was_disturbed}};
  for (size_t kind = 0; kind < kKinds; ++kind) json["seconds"][kKindNames[kind]] = measurement.speeds.seconds[kind];
  try {
    write_file_atomically(file, json.dump(2) + "\n");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): without a cache, each plan measures.
  }
}

// Gives up on a process that is stuck, and on a folder that cannot be written.
std::optional<File> wait_for_turn(const fs::path& folder) {
  try {
    create_folder(folder);
    File lock(folder / "lock", File::Mode::kUpdate);
    const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
    while (!lock.try_lock() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return lock;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::string line_with(std::string_view start, const fs::path& file) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(start)) return line;
  }
  return "";
}

std::string gpu_models() {
  std::vector<std::string> models;
  std::error_code absent;
  for (const fs::directory_entry& gpu : fs::directory_iterator("/proc/driver/nvidia/gpus", absent))
    models.push_back(line_with("Model", gpu.path() / "information"));
  std::ranges::sort(models);
  std::string text = environment_variable("CUDA_VISIBLE_DEVICES").value_or("");
  for (const std::string& model : models) text += model;
  return text;
}

}  // namespace

fs::path SpeedCache::usual_folder() {
  const std::string home = environment_variable("HOME").value_or("/");
  return fs::path(environment_variable("XDG_CACHE_HOME").value_or(home + "/.cache")) / "shardtune/speeds";
}

std::string SpeedCache::key_of(const Setup& setup, std::string_view version) {
  const planning::Arithmetic& arithmetic = setup.arithmetic;
  crypto::Sha256 hash;
  hash.add(fmt::format("{}\n{}\n{} {} {} {} {} {} {}\n{}", version, line_with("model name", "/proc/cpuinfo"),
                       ops::tuned::vector_instructions(), ops::usable_cores(), setup.threads,
                       static_cast<int>(arithmetic.kernels), static_cast<int>(arithmetic.precision), arithmetic.exact,
                       launch::FileSystem::of(setup.folder).id, arithmetic.on_gpu() ? "GPU " + gpu_models() : ""));
  return hash.finish().substr(0, 16);
}

Speeds SpeedCache::find(const std::string& key, const std::function<Measurement()>& measure,
                        Clock::time_point now) const {
  const fs::path file = folder_ / (key + ".json");
  if (const std::optional<Entry> kept = read_entry(file, now); kept && kept->is_fresh) return kept->speeds;
  const std::optional<File> turn = wait_for_turn(folder_);
  const std::optional<Entry> kept = read_entry(file, now);
  if (kept && kept->is_fresh) return kept->speeds;
  Measurement measurement = measure();
  // Other work only makes a machine seem slower, so an old entry may know better.
  if (kept && measurement.was_disturbed && kept->speeds.seconds[kMatmul] < measurement.speeds.seconds[kMatmul])
    measurement.speeds = kept->speeds;
  write_entry(file, measurement, now);
  return measurement.speeds;
}

Speeds read_speeds(const fs::path& file) { return speeds_in(read_json_object(file), file); }

}  // namespace shardtune::timing

#include "report/record.h"

#include <chrono>
#include <random>
#include <thread>

#include "base/error.h"
#include "crypto/sha256.h"
#include "recipe/schema.h"
#include "run/run_folder.h"

namespace shardtune::report {
namespace {

constexpr const char* kRecordVersionKey = "shardtune_tracker_format";
constexpr int kRecordVersion = 1;

// The reporter of a run that was just killed may still be sending its last steps.
File lock_beside(fs::path file) {
  create_folder(file.parent_path());
  File lock(file.replace_extension(".lock"), File::Mode::kUpdate);
  while (!lock.try_lock()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return lock;
}

// Of all that decides a run's curves.
std::string digest_of_run(const run::Fingerprint& fingerprint) {
  crypto::Sha256 hash;
  hash.add(fmt::format("{} {} {}", fingerprint.steps, fingerprint.data, fingerprint.model));
  for (const auto& [name, value] : fingerprint.settings) {
    const recipe::Key* key = recipe::find_key(name);
    if (key != nullptr && !key->may_change) hash.add(fmt::format("\n{}={}", name, value));
  }
  return hash.finish();
}

Json read_stored(const fs::path& file) {
  if (!fs::exists(file)) return Json::object();
  const Json stored = Json::parse(read_file(file), nullptr, /*allow_exceptions=*/false);
  bool is_sound = stored.contains("id") && stored.value(kRecordVersionKey, Json()) == kRecordVersion;
  for (const auto& [name, value] : stored.items()) is_sound &= name == kRecordVersionKey || value.is_string();
  if (is_sound) return stored;
  throw InputError("{} is damaged, or a later release wrote it; upgrade shardtune, or delete it to begin a new record",
                   fs::canonical(file).string());
}

}  // namespace

std::string without_credentials(std::string_view text) {
  constexpr std::string_view kMark = "://";
  std::string clean;
  for (size_t mark = text.find(kMark); mark != std::string_view::npos; mark = text.find(kMark)) {
    clean += text.substr(0, mark + kMark.size());
    // The Hub's paths have an @ before a revision, and no credentials.
    const bool is_hubs = clean.ends_with("hf://");
    text.remove_prefix(mark + kMark.size());
    if (is_hubs) continue;
    std::string_view address = text.substr(0, text.find_first_of(" \n\""));
    text.remove_prefix(address.size());
    address.remove_prefix(address.rfind('@') + 1);
    clean += address.substr(0, address.find_first_of("?#"));
  }
  return clean += text;
}

Record::Record(const fs::path& output, const std::string& tracker, const run::Fingerprint& fingerprint, bool begins)
    : file_(output / run::RunFolder::kTrackers / (tracker + ".json")),
      lock_(lock_beside(file_)),
      stored_(read_stored(file_)),
      folder_name_(fs::canonical(output).filename()),
      steps_(fingerprint.steps) {
  for (const auto& [name, value] : fingerprint.settings) {
    if (!name.starts_with("report.")) settings_[name] = without_credentials(value);
  }
  const std::string digest = digest_of_run(fingerprint);
  if (stored_.empty() || (begins && noted("run") != digest)) {
    std::random_device random;
    stored_ = {{kRecordVersionKey, kRecordVersion}, {"id", fmt::format("{:08x}{:08x}", random(), random())}};
  }
  note("run", digest);
}

void Record::note(const std::string& name, const std::string& value) {
  if (noted(name) == value) return;
  stored_[name] = value;
  write_json_file(file_, stored_);
}

}  // namespace shardtune::report

#include "comparison/stored_report.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/untrusted_json.h"
#include "comparison/html.h"
#include "crypto/sha256.h"
#include "model/adapter.h"
#include "run/model_digest.h"
#include "run/run_folder.h"

namespace shardtune::comparison {
namespace {

using run::RunFolder;

constexpr const char* kReportVersionKey = "shardtune_report_format";
constexpr int64_t kReportVersion = 1;
constexpr std::string_view kFilePrefix = "file-";
constexpr size_t kNameDigits = 12;
constexpr int64_t kLargestReportBytes = int64_t{64} << 20;
constexpr int64_t kMostReportValues = 1'000'000;

std::string sha256_of(std::string_view text) {
  crypto::Sha256 hash;
  hash.add(text);
  return hash.finish();
}

std::string state_of_folder(const fs::path& folder) {
  std::string description = read_file(folder / RunFolder::kRunFile);
  if (RunFolder(folder).is_finished()) return description;
  return fmt::format("{}{}", description, RunFolder::checkpoints_of(folder).steps());
}

}  // namespace

std::string report_name(const std::string& file) {
  if (file.empty()) return kHeldOut;
  std::error_code absent;
  const fs::path path = fs::canonical(file, absent);
  return std::string(kFilePrefix) + sha256_of(absent ? file : path.string()).substr(0, kNameDigits);
}

bool is_report_name(const std::string& name) {
  return name == kHeldOut || (name.starts_with(kFilePrefix) && name.size() == kFilePrefix.size() + kNameDigits &&
                              name.find_first_not_of("0123456789abcdef", kFilePrefix.size()) == std::string::npos);
}

std::vector<std::string> stored_report_names(const fs::path& run) {
  std::vector<std::string> names;
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator(run / kReportsFolder, absent)) {
    if (file.extension() == ".json" && is_report_name(file.stem())) names.push_back(file.stem());
  }
  std::ranges::sort(names);
  return names;
}

std::string stamp_of_run(const fs::path& run) {
  if (RunFolder::holds_run(run)) return sha256_of(state_of_folder(run));
  std::string states;
  for (int64_t i = 0; RunFolder::holds_run(run / RunFolder::replica_name(i)); ++i)
    states += state_of_folder(run / RunFolder::replica_name(i));
  return sha256_of(states);
}

std::string digest_of_result(const fs::path& result) {
  return fs::exists(result / model::kAdapterConfigFile) ? run::digest_of_adapter(result) : run::digest_of_model(result);
}

Json new_report() { return {{kReportVersionKey, kReportVersion}}; }

Json read_report(const fs::path& run, const std::string& name) {
  const fs::path file = run / kReportsFolder / (name + ".json");
  if (std::error_code absent; !fs::is_regular_file(file, absent)) return nullptr;
  const std::string text = read_bounded_file(file, kLargestReportBytes);
  if (check_json(text, kMostReportValues) != JsonCheck::kSound) return nullptr;
  Json report = Json::parse(text);
  if (!report.contains(kReportVersionKey)) return nullptr;
  if (const Json& version = report.at(kReportVersionKey); version != kReportVersion) {
    throw InputError(
        "{}: the format version is {}, and this shardtune reads version {}; upgrade it, or delete the file",
        file.string(), version.dump(), kReportVersion);
  }
  return report;
}

fs::path store_report(const fs::path& run, const std::string& name, const Json& report) {
  const fs::path folder = run / kReportsFolder;
  // Not its parents: a run that was deleted meanwhile must stay so.
  std::error_code failure;
  fs::create_directory(folder, failure);
  if (failure) throw RunError("cannot create {}: {}", folder.string(), failure.message());
  fs::path page = folder / (name + ".html");
  // What it was made from has gone, so it could not be made again.
  if (const Json earlier = read_report(run, name);
      earlier.is_object() && earlier.value("stamp", Json()) == report.at("stamp") &&
      !earlier.value("against", Json()).is_null() && report.at("against").is_null()) {
    log::warn("the run keeps its earlier report, which did compare the models");
    return page;
  }
  write_file_atomically(page, as_html(report));
  write_file_atomically(folder / (name + ".json"), report.dump() + "\n");
  return page;
}

}  // namespace shardtune::comparison

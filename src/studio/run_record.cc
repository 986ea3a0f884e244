#include "studio/run_record.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "studio/settings.h"
#include "studio/workspace.h"

namespace shardtune::studio {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kVersionKey = "shardtune_studio_format";
constexpr std::array<std::string_view, 3> kWishes = {"wait", "run", "stop"};

fs::path file_in(const fs::path& run) { return run / Workspace::kOwnFolder / "record.json"; }

}  // namespace

bool RunRecord::is_in(const fs::path& run) { return is_there(file_in(run)); }

std::optional<RunRecord> RunRecord::read(const fs::path& run) {
  if (!is_in(run)) return std::nullopt;
  const std::string file = file_in(run);
  const Json json = read_json_object(file);
  if (const Json version = json.value(kVersionKey, Json()); version != kFormatVersion) {
    throw InputError("{}: the format version is {}, and this shardtune reads version {}; upgrade it", file,
                     version.dump(), kFormatVersion);
  }
  try {
    const auto* wish = std::ranges::find(kWishes, json.at("wish").get<std::string>());
    return RunRecord{json.at("name"),
                     json.at("settings").get<Settings>(),
                     json.at("nproc"),
                     json.at("replicas"),
                     wish == kWishes.end() ? Wish::kStop : static_cast<Wish>(wish - kWishes.begin()),
                     json.at("created"),
                     json.at("queued")};
  } catch (const Json::exception& error) {
    throw InputError("{} is damaged: {}; restore or delete it", file, json_error_text(error));
  }
}

void RunRecord::write(const fs::path& run) const {
  create_private_folder(run);
  create_private_folder(file_in(run).parent_path());
  write_json_file(file_in(run), {{kVersionKey, kFormatVersion},
                                 {"name", name},
                                 {"settings", settings},
                                 {"nproc", nproc},
                                 {"replicas", replicas},
                                 {"wish", kWishes[static_cast<size_t>(wish)]},
                                 {"created", created},
                                 {"queued", queued}});
}

Words RunRecord::train_arguments(const fs::path& run) const {
  Settings all = settings;
  all["output"] = run.string();
  Words words = overrides_of(all);
  words.insert(words.begin(), "train");
  std::ranges::move(launch_flags(nproc, replicas), std::back_inserter(words));
  return words;
}

Words launch_flags(int64_t nproc, int64_t replicas) {
  Words words;
  if (nproc > 1) words.insert(words.end(), {"--nproc", std::to_string(nproc)});
  if (replicas > 1) words.insert(words.end(), {"--local-replicas", std::to_string(replicas)});
  // Replicas restart unasked.
  if (nproc > 1 && replicas == 1) words.insert(words.end(), {"--max-restarts", "3"});
  return words;
}

}  // namespace shardtune::studio

#include "hub/snapshot.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "hub/names.h"
#include "hub/repo.h"
#include "hub/web_address.h"

namespace shardtune::hub {
namespace {

bool matches_any(const std::string& path, const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return fnmatch((pattern.ends_with('/') ? pattern + "*" : pattern).c_str(), path.c_str(), 0) == 0;
  });
}

}  // namespace

fs::path download_snapshot(const SnapshotOptions& options) {
  const auto [id, revision] = without_web_address(options.repo, options.revision);
  require_repo_id(id);
  if (is_url(options.folder.string())) {
    throw InputError(
        "--output-dir is {}, but only local folders can be written; name one, and copy it there afterwards",
        options.folder.string());
  }
  Repo repo(Settings::from_environment(), id, revision);
  std::set<std::string> files = repo.files();
  const int64_t all = std::ssize(files);
  std::erase_if(files, [&](const std::string& path) {
    return matches_any(path, options.ignore) || !(options.include.empty() || matches_any(path, options.include));
  });
  if (files.empty()) {
    throw InputError("{} has {}, and none is left to download; check the name and the patterns", id,
                     counted(all, "file"));
  }
  for (const std::string& path : files) {
    if (is_repo_path(path)) continue;
    throw InputError("{} lists {:.300?}, which is no safe name for a file; leave it out with --ignore-patterns", id,
                     path);
  }

  if (options.folder.empty()) {
    for (const std::string& path : files) repo.fetch(path);
    repo.remember_revision();
  } else {
    repo.fetch_into(files, options.folder);
  }
  log::info("{} of {} at commit {:.12}", counted(std::ssize(files), "file"), id, repo.commit());
  return options.folder.empty() ? repo.folder() : options.folder;
}

}  // namespace shardtune::hub

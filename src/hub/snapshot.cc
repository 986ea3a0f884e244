#include "hub/snapshot.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "hub/names.h"
#include "hub/repo.h"

namespace shardtune::hub {
namespace {

bool matches_any(const std::string& path, const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return fnmatch((pattern.ends_with('/') ? pattern + "*" : pattern).c_str(), path.c_str(), 0) == 0;
  });
}

}  // namespace

fs::path download_snapshot(const SnapshotOptions& options) {
  require_repo_id(options.repo);
  Repo repo(Settings::from_environment(), options.repo, options.revision);
  std::set<std::string> files = repo.files();
  if (!repo.is_online())
    log::warn("without the Hub, there is no telling whether the cache has all of {}", options.repo);
  const int64_t all = std::ssize(files);
  std::erase_if(files, [&](const std::string& path) {
    return matches_any(path, options.ignore) || !(options.include.empty() || matches_any(path, options.include));
  });
  if (files.empty()) {
    throw InputError("{} has {}, and none is left to download; check the name and the patterns", options.repo,
                     counted(all, "file"));
  }
  for (const std::string& path : files) {
    if (is_repo_path(path)) continue;
    throw InputError("{} lists {:.300?}, which is no safe name for a file; leave it out with --ignore-patterns",
                     options.repo, path);
  }

  for (const std::string& path : files)
    options.folder.empty() ? repo.fetch(path) : repo.fetch_into(path, options.folder);
  if (options.folder.empty()) repo.remember_revision();
  log::info("{} of {} at commit {:.12}", counted(std::ssize(files), "file"), options.repo, repo.commit());
  return options.folder.empty() ? repo.folder() : options.folder;
}

}  // namespace shardtune::hub

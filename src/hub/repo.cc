#include "hub/repo.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/log.h"
#include "base/wrap.h"
#include "hub/download.h"
#include "hub/names.h"
#include "hub/offline.h"
#include "hub/plain_folder.h"

namespace shardtune::hub {
namespace {

std::atomic<Vouched> vouched = Vouched::kNothing;

}  // namespace

void vouch_for_cached(Vouched copies) { vouched = std::max(vouched.load(), copies); }

Repo::Repo(Settings settings, std::string id, std::string revision)
    : settings_(std::move(settings)),
      id_(std::move(id)),
      revision_(std::move(revision)),
      cache_(settings_, id_),
      client_(settings_) {
  expect(is_repo_id(id_) || is_dataset(id_), "a valid repository id");
  if (!is_safe_path(revision_)) throw InputError("{:?} is not a branch, tag or commit of {}", revision_, id_);
  commit_ = cache_.find_commit(revision_).value_or("");
  if (commit_ == revision_) return;
  ask_for_listing(revision_, commit_.empty() ? Client::Patience::kRetry : Client::Patience::kOneTry);
  if (commit_.empty()) fail_as_not_cached(revision_ == "main" ? id_ : fmt::format("revision {} of {}", revision_, id_));
}

bool Repo::is_settled(const std::string& path) const { return is_cached(path) || cache_.knows_absent(commit_, path); }

bool Repo::is_online() {
  if (!listing_ && failure_.empty()) ask_for_listing(commit_, Client::Patience::kRetry);
  return listing_.has_value();
}

bool Repo::contains(const std::string& path) {
  expect(is_safe_path(path), "a path that stays inside the snapshot");
  if (is_settled(path)) return is_cached(path);
  if (vouched != Vouched::kNothing && !is_online() && is_cached("config.json")) return false;
  return require_listing(fmt::format("{} of {}", path, id_)).contains(path);
}

void Repo::fetch(const std::string& path) {
  if (!contains(path)) return listing_ ? cache_.remember_absent(commit_, path) : void();
  if (is_cached(path)) return;
  explain_failure(path, [&] { download_to_cache(path); });
}

std::set<std::string> Repo::files() {
  if (is_online() && listing_) return *listing_;
  if (std::optional<std::set<std::string>> recorded = cache_.find_listing(commit_)) return *std::move(recorded);
  if (vouched == Vouched::kModelsAndData && !is_online() && fs::is_directory(folder())) return cached_files();
  return require_listing(fmt::format("the list of the files of {}", id_));
}

std::set<std::string> Repo::known_files() {
  if (std::optional<std::set<std::string>> recorded = cache_.find_listing(commit_)) return *std::move(recorded);
  return is_online() && listing_ ? *listing_ : cached_files();
}

std::set<std::string> Repo::cached_files() const {
  std::set<std::string> cached;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder())) {
    if (entry.is_regular_file()) cached.insert(entry.path().lexically_relative(folder()));
  }
  return cached;
}

void Repo::fetch_into(const std::set<std::string>& paths, const fs::path& destination) {
  for (const std::string& path : paths) expect(contains(path), "a file of the commit");
  PlainFolder plain(destination, commit_);
  for (const std::string& path : paths) {
    explain_failure(path, [&] {
      is_cached(path) ? plain.want_copy(folder() / path, path) : plain.want(client_.describe(id_, commit_, path));
    });
  }
  plain.check_nothing_is_lost();
  for (const std::string& path : paths) explain_failure(path, [&] { plain.put(path, client_); });
}

void Repo::remember_revision() const {
  if (listing_) cache_.remember_listing(commit_, *listing_);
  cache_.remember_commit(revision_, commit_);
}

void Repo::explain_failure(const std::string& path, const std::function<void()>& transfer) const {
  try {
    transfer();
  } catch (const Unreachable& error) {
    throw Unreachable("cannot download {} of {}: {}; the same command continues from where this one stopped", path, id_,
                      error.what());
  } catch (const fs::filesystem_error& error) {
    throw RunError("cannot store {} of {} at {}: {}", path, id_, error.path1().string(), error.code().message());
  }
}

void Repo::ask_for_listing(const std::string& revision, Client::Patience patience) {
  if (!settings_.offline_because.empty()) return;
  has_had_retries_ = patience == Client::Patience::kRetry;
  const bool is_first = failure_.empty();
  try {
    const std::string commit = client_.look_up(id_, revision, patience).commit;
    listing_ = cache_.find_listing(commit);  // A commit's files never change.
    if (!listing_) listing_ = client_.list(id_, commit, patience);
    commit_ = commit;
  } catch (const Unreachable& error) {
    failure_ = error.what();
    if (!commit_.empty() && is_first) log::warn("cannot reach the Hub: {}; using the cached copy of {}", failure_, id_);
  } catch (const Denied& error) {
    if (commit_.empty()) throw;
    failure_ = error.what();
    is_denied_ = true;
    if (is_first) log::warn("using the cached copy of {}, as {}", id_, failure_);
  } catch (const InputError& error) {
    if (commit_.empty()) throw;
    throw InputError("{}; or set HF_HUB_OFFLINE=1 to use the cached copy", error.what());
  }
}

// The one try that a cached copy gets was not enough, if that copy lacks something.
const std::set<std::string>& Repo::require_listing(const std::string& what) {
  if (!listing_ && !has_had_retries_ && !is_denied_) ask_for_listing(commit_, Client::Patience::kRetry);
  if (!listing_) fail_as_not_cached(what);
  return *listing_;
}

void Repo::fail_as_not_cached(const std::string& what) const {
  std::string local = is_dataset(id_) ? "local files" : "a model folder";
  if (!commit_.empty()) local += fmt::format(", such as {} if you know that what it has is enough", folder().string());
  if (!settings_.offline_because.empty()) {
    throw NotCached("{} is not in the cache at {}, and {} forbids downloading it; unset that, or name {}", what,
                    cache_.root().string(), settings_.offline_because, local);
  }
  if (is_denied_) throw Denied("{} is not cached, and {}", what, failure_);
  throw Unreachable("cannot reach the Hub, and {} is not cached: {}; check the network, or name {}", what, failure_,
                    local);
}

void Repo::download_to_cache(const std::string& path) {
  const RemoteFile file = client_.describe(id_, commit_, path);
  const File lock = cache_.lock_blob(file.tag, path);
  if (is_cached(path)) return;  // The process that held the lock has done it.

  std::error_code missing;
  const bool is_new = fs::file_size(cache_.blob(file.tag), missing) != static_cast<uintmax_t>(file.size);
  if (is_new) {
    if (!std::exchange(has_announced_download_, true))
      log::summary("Downloading {} into {}", id_, cache_.root().string());
    download(client_, file, cache_.blob(file.tag));
  }
  cache_.link(file.tag, commit_, path, is_new);
}

}  // namespace shardtune::hub

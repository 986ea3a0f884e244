#include "hub/plain_folder.h"

#include <utility>

#include "base/disk_space.h"
#include "base/log.h"
#include "hub/download.h"
#include "hub/object_ids.h"

namespace shardtune::hub {
namespace {

constexpr const char* kLock = "lock";

File locked(const fs::path& staging, const fs::path& folder) {
  create_folder(staging);
  File lock(staging / kLock, File::Mode::kUpdate);
  if (!lock.try_lock()) {
    throw InputError("another download is writing to {}; wait for it, or choose another folder", folder.string());
  }
  return lock;
}

bool has_size(const fs::path& file, int64_t bytes) {
  std::error_code absent;
  return fs::file_size(file, absent) == static_cast<uintmax_t>(bytes);
}

std::string sha256_of(const fs::path& path) {
  const File file(path, File::Mode::kRead);
  return hash_of(Body::of(file)).finish();
}

}  // namespace

PlainFolder::PlainFolder(fs::path folder)
    : folder_(std::move(folder)), staging_(folder_ / ".cache/shardtune"), lock_(locked(staging_, folder_)) {}

PlainFolder::~PlainFolder() {
  // A folder that still holds something stays.
  std::error_code ignored;
  for (const fs::path& path : {staging_ / kLock, staging_, staging_.parent_path()}) fs::remove(path, ignored);
}

void PlainFolder::download(Client& client, const RemoteFile& file) const {
  if (has_size(folder_ / file.path, file.size)) {
    const File present(folder_ / file.path, File::Mode::kRead);
    if (has_id(Body::of(present), file.tag)) return;
  }
  const fs::path staged = staging_ / (file.tag + ".blob");
  hub::download(client, file, staged);
  move_into_place(staged, file.path);
}

void PlainFolder::copy(const fs::path& cached, const std::string& path) const {
  const auto bytes = static_cast<int64_t>(fs::file_size(cached));
  if (has_size(folder_ / path, bytes) && sha256_of(folder_ / path) == sha256_of(cached)) return;
  require_disk_space(folder_, bytes, path, "choose a folder on a larger disk");
  // Not a hard link, through which an edit would damage the cache.
  const fs::path staged = staging_ / "copy.incomplete";
  fs::remove(staged);
  fs::copy_file(cached, staged);
  fs::permissions(staged, fs::perms::owner_write, fs::perm_options::add);
  File(staged, File::Mode::kRead).sync();
  move_into_place(staged, path);
}

void PlainFolder::move_into_place(const fs::path& staged, const std::string& path) const {
  const fs::path destination = folder_ / path;
  create_folder(destination.parent_path());
  if (fs::exists(destination)) log::warn("replacing {}, which differs from the Hub's", destination.string());
  fs::rename(staged, destination);
}

}  // namespace shardtune::hub

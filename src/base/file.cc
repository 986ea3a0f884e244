#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/profile.h"

namespace shardtune {
namespace {

int open_flags(File::Mode mode) {
  if (mode == File::Mode::kRead) return O_RDONLY;
  return O_RDWR | O_CREAT | (mode == File::Mode::kCreate ? O_TRUNC : 0);
}

// Makes the folder's entries durable. Some file systems cannot, which is no reason to fail.
void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) {
    throw RunError("cannot rename {} to {}: {}", from.string(), to.string(), std::strerror(errno));
  }
  sync_folder(to.parent_path());
}

}  // namespace

File::File(fs::path path, Mode mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), open_flags(mode) | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0 && mode != Mode::kRead) fail("create");
  if (descriptor_ < 0) {
    throw InputError("cannot read {}: {}; check the path and its permissions", path_.string(), std::strerror(errno));
  }
  if (fs::is_directory(path_)) {
    close(descriptor_);
    throw InputError("cannot read {}: it is a folder; name a file", path_.string());
  }
}

File File::create_unnamed(const fs::path& folder, std::string_view purpose) {
  std::string name = folder / fmt::format(".{}-XXXXXX", purpose);
  const int descriptor = mkstemp(name.data());
  if (descriptor < 0) throw RunError("cannot create a file in {}: {}", folder.string(), std::strerror(errno));
  close(descriptor);
  File file(name, Mode::kUpdate);
  unlink(name.c_str());
  file.path_ = fmt::format("the {} file in {}", purpose, folder.string());
  return file;
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail("measure");
  return status.st_size;
}

void File::read_at(int64_t offset, std::span<std::byte> bytes) const {
  const profile::Span span("read", profile::Kind::kDisk);
  while (!bytes.empty()) {
    const ssize_t moved = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) fail("read");
    if (moved == 0) throw RunError("cannot read {}: it ends early, at byte {}", path_.string(), offset);
    offset += moved;
    bytes = bytes.subspan(moved);
  }
}

void File::write_at(int64_t offset, std::span<const std::byte> bytes) const {
  const profile::Span span("write", profile::Kind::kDisk);
  while (!bytes.empty()) {
    const ssize_t moved = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) fail("write");
    offset += moved;
    bytes = bytes.subspan(moved);
  }
}

void File::append(std::string_view text) const { write_at(size(), std::as_bytes(std::span(text))); }

void File::resize(int64_t bytes) const {
  if (ftruncate(descriptor_, bytes) != 0) fail("resize");
}

void File::reserve(int64_t offset, int64_t bytes) const {
  if (fallocate(descriptor_, 0, offset, bytes) == 0) return;
  if (errno != EOPNOTSUPP) fail("make room in");
  if (size() < offset + bytes) resize(offset + bytes);
}

void File::sync() const {
  const profile::Span span("sync", profile::Kind::kDisk);
  if (fsync(descriptor_) != 0) fail("write");
}

bool File::try_lock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) fail("lock");
  return false;
}

void File::fail(std::string_view action) const {
  throw RunError("cannot {} {}: {}", action, path_.string(), std::strerror(errno));
}

std::string read_file(const fs::path& path) {
  const File file(path, File::Mode::kRead);
  std::string contents;
  contents.reserve(file.size());
  std::array<char, 65536> chunk;
  while (const ssize_t moved = read(file.descriptor(), chunk.data(), chunk.size())) {
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) throw RunError("cannot read {}: {}", path.string(), std::strerror(errno));
    contents.append(chunk.data(), moved);
  }
  return contents;
}

void write_file_atomically(const fs::path& path, std::string_view contents) {
  const fs::path staged = fmt::format("{}.{}.partial", path.string(), getpid());
  try {
    const File file(staged, File::Mode::kCreate);
    file.append(contents);
    file.sync();
    rename_durably(staged, path);
  } catch (const RunError&) {
    unlink(staged.c_str());
    throw;
  }
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    throw InputError("cannot create the folder {}: {}; choose another place", folder.string(), error.message());
}

void publish_folder(const fs::path& staged, const fs::path& destination) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(staged)) {
    if (entry.is_regular_file()) File(entry.path(), File::Mode::kRead).sync();
  }
  sync_folder(staged);
  rename_durably(staged, destination);
}

}  // namespace shardtune

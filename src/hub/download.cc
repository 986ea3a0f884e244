#include "hub/download.h"

#include <algorithm>
#include <optional>

#include "base/log.h"
#include "base/progress.h"
#include "base/quantity.h"
#include "hub/names.h"
#include "hub/sha256.h"

namespace shardtune::hub {
namespace {

constexpr int64_t kHashChunkBytes = int64_t{1} << 20;
constexpr int64_t kSmallFileBytes = int64_t{1} << 20;  // Arrives too soon to need a bar.

Sha256 hash_contents(const File& file) {
  Sha256 hash;
  std::string chunk;
  for (int64_t offset = 0, size = file.size(); offset < size; offset += kHashChunkBytes) {
    chunk.resize(std::min(kHashChunkBytes, size - offset));
    file.read_at(offset, std::as_writable_bytes(std::span(chunk)));
    hash.add(chunk);
  }
  return hash;
}

void require_space(const RemoteFile& file, const File& partial) {
  const fs::path folder = partial.path().parent_path();
  const int64_t needed = file.size - partial.size();
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  // Some network file systems report a capacity of nothing.
  if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(needed)) return;
  throw RunError("{} of {} needs {} in {}, which has {} free; make room, or set HF_HUB_CACHE to a larger disk",
                 file.path, file.repo, format_bytes(needed), folder.string(),
                 format_bytes(static_cast<int64_t>(space.available)));
}

// Fills `partial` from its present end, and tells whether the whole is sound.
bool complete(Client& client, const RemoteFile& file, const File& partial) {
  require_space(file, partial);
  const int64_t start = partial.size();
  if (start > 0) log::info("Resuming {} at {}", file.path, format_bytes(start));
  Sha256 hash = hash_contents(partial);
  std::optional<Progress> progress;
  if (file.size >= kSmallFileBytes || is_sha256(file.tag)) progress.emplace(file.path, file.size, start);

  const std::string total = format_bytes(file.size);
  client.read(file, start, [&](int64_t offset, std::string_view bytes) {
    if (offset == 0) {
      partial.resize(0);
      hash = Sha256();
    }
    partial.write_at(offset, std::as_bytes(std::span(bytes)));
    hash.add(bytes);
    const int64_t done = offset + std::ssize(bytes);
    if (progress) progress->update(done, fmt::format("{} of {}", format_bytes(done), total));
  });
  return !is_sha256(file.tag) || hash.finish() == file.tag;
}

}  // namespace

void download(Client& client, const RemoteFile& file, const fs::path& destination) {
  const File partial(destination.string() + ".incomplete", File::Mode::kUpdate);
  if (partial.size() > file.size) partial.resize(0);
  const bool resumed = partial.size() > 0;
  bool sound = complete(client, file, partial);
  if (!sound && resumed) {
    log::warn("the part of {} from an earlier download was damaged; starting again", file.path);
    partial.resize(0);
    sound = complete(client, file, partial);
  }
  if (!sound) {
    fs::remove(partial.path());
    throw RunError("{} of {} arrived damaged: its SHA-256 is not {}; try again, and check any proxy or mirror",
                   file.path, file.repo, file.tag);
  }
  partial.sync();
  fs::rename(partial.path(), destination);
}

}  // namespace shardtune::hub

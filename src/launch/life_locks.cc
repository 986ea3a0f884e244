#include "launch/life_locks.h"

#include <fcntl.h>

#include <optional>

namespace shardtune::launch {
namespace {

// By its token, since a host's replacement has the same index.
struct flock byte_of(const Host& host) {
  constexpr size_t kDigits = 7;
  return {.l_type = F_WRLCK,
          .l_whence = SEEK_SET,
          .l_start = std::strtol(host.token.substr(0, kDigits).c_str(), nullptr, 16),
          .l_len = 1};
}

std::optional<bool> is_locked(const comm::Descriptor& file, const Host& host) {
  struct flock byte = byte_of(host);
  if (fcntl(file.get(), F_OFD_GETLK, &byte) != 0) return std::nullopt;
  return byte.l_type != F_UNLCK;
}

}  // namespace

void LifeLocks::keep_up(const fs::path& file, const Host& own, const Roll& roll) {
  if (!file_.is_open()) {
    file_ = comm::Descriptor(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    struct flock byte = byte_of(own);
    fcntl(file_.get(), F_OFD_SETLK, &byte);
  }
  for (const Host& host : roll.hosts) {
    if (host.token != own.token && !seen_.contains(host.token) && is_locked(file_, host) == true)
      seen_.insert(host.token);
  }
}

bool LifeLocks::is_gone(const Host& host) const {
  return seen_.contains(host.token) && is_locked(file_, host) == false;
}

}  // namespace shardtune::launch

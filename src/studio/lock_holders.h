#pragma once

#include <sys/types.h>

#include <vector>

#include "base/file.h"

// A process is known by a lock that it holds. Unlike a stored id, that ends with it and is never another's.
namespace shardtune::studio {

bool is_locked(const fs::path& file);

// Those of this host that have the file open, but for the children of such.
std::vector<pid_t> first_holders(const fs::path& file);

// The process of the command that `id` was forked from, which may be `id` itself.
pid_t command_of(pid_t id);

}  // namespace shardtune::studio

#pragma once

#include <set>
#include <string>

#include "base/file.h"
#include "comm/descriptor.h"
#include "launch/roll.h"

namespace shardtune::launch {

// Each launcher locks a byte of one file for as long as it lives. Where hosts share that file, it tells a host that is
// down from one that is only cut off. A free byte proves nothing unless this host has seen it locked, since the file or
// the locks may be its own.
class LifeLocks {
 public:
  // Creates the file if need be, takes the lock of `own`, and looks for those of the roll's other hosts. A file system
  // that refuses any of that just gives no proof.
  void keep_up(const fs::path& file, const Host& own, const Roll& roll);

  bool is_gone(const Host& host) const;

 private:
  comm::Descriptor file_;
  std::set<std::string> seen_;  // Tokens.
};

}  // namespace shardtune::launch

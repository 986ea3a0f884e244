#pragma once

#include "shadow/ancestry.h"

namespace shardtune::shadow {

// The work of a keeper's process: answers the requests of channel.h, with a thread for each connection. At the Unix
// socket `listener` it admits the processes that descend from `launcher`. It listens on the network only once one of
// those has asked, and then admits whoever knows the token that it gave in reply. It exits 0 if it is told to end.
[[noreturn]] void keep_shadows(int listener, const Process& launcher);

}  // namespace shardtune::shadow

#pragma once

#include <string>

// torchrun's agent starts its ranks anew when one fails, and when a host comes or goes. TORCHELASTIC_RESTART_COUNT
// counts only the first, so a rank leaves a note for its successor in the agent's log folder. Without an agent these do
// nothing.
namespace shardtune::launch {

// Says that training has begun, and later perhaps which `loss` has ended it.
void leave_note_with_agent(const std::string& loss = "");

// Why the agent has started this command again. Empty if it has not.
std::string cause_of_agents_restart();

}  // namespace shardtune::launch

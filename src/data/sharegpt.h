#pragma once

#include "base/json_fwd.h"

// Chats in ShareGPT's spelling: {"from": "human", "value": "..."}. Errors leave the place to the caller.
namespace shardtune::data {

// The turns as messages, not yet checked. Those that already have a role stay as they are. With `as_calls`, a
// function_call becomes an answer with tool_calls and an observation a tool's message; otherwise they become an answer
// and a user's turn with the same text.
Json from_sharegpt(Json turns, bool as_calls);

bool has_function_calls(const Json& turns);

// ShareGPT lists bare functions, which templates expect inside {"type": "function"}.
Json as_tool_list(Json functions);

}  // namespace shardtune::data

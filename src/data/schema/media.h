#pragma once

#include <cstddef>
#include <string_view>

#include "base/json_fwd.h"
#include "data/schema/columns.h"

// Only text is trained, even in a model that also sees and hears. A row without its picture would teach the model to
// describe what it was not shown, so these refuse it, with an InputError that leaves the place to the caller.
namespace shardtune::data {

// For a column of `row` that holds an image, a video or audio. The message calls the row `subject`.
void refuse_media_columns(const Json& row, const Columns& columns, std::string_view subject);

// For one in a part of the message's content, or beside that. `number` counts the chat's messages from 1.
void refuse_media_in_message(const Json& message, size_t number, bool is_tool_result);

}  // namespace shardtune::data

#pragma once

#include <string>
#include <string_view>

#include "base/file.h"
#include "text/tokenizer.h"

// The files by which a result tells other programs, and a later run, how its text was laid out.
namespace shardtune::data {

// A template that writes what `template: none` trains on: start tokens, then each message, with EOS after an answer.
std::string plain_template_source(const text::Tokenizer& tokenizer);

// Copies whichever tokenizer files `base` has into `folder`, without the chat template that its config may hold.
//
// transformers 5's classes for each model replace the rules in tokenizer.json with their own, and so may split a text
// otherwise than training did. `name_generic_class` makes the copy name the class that follows the file.
void copy_tokenizer_files(const fs::path& base, const fs::path& folder, bool name_generic_class);

// Copies the template that `base` keeps for chats with tools, if it has one.
void copy_tool_template(const fs::path& base, const fs::path& folder);

}  // namespace shardtune::data

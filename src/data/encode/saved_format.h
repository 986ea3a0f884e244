#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/file.h"

// The files by which a result tells other programs, and a later run, how its text was laid out.
namespace shardtune::data {

// Copies whichever tokenizer and processor files `base` has into `folder`, with `chat_template`, which may be empty, in
// place of its own.
//
// transformers 5's classes for each model replace the rules in tokenizer.json with their own, and so may split a text
// otherwise than training did. `name_generic_class` makes the copy name the class that follows the file.
void copy_tokenizer_files(const fs::path& base, const fs::path& folder, bool name_generic_class,
                          const std::string& chat_template);

// The templates beside the default one, such as tool_use. Each is NAME.jinja in this folder, or in an older model
// part of tokenizer_config.json.
constexpr const char* kNamedTemplates = "additional_chat_templates";
using NamedTemplates = std::map<std::string, std::string>;
NamedTemplates named_templates_in(std::string_view tokenizer_config);

// Copies those of `base`, as files.
void copy_named_templates(const fs::path& base, const fs::path& folder, const std::string& default_system);

void name_eos_token(const fs::path& folder, const std::string& token);

}  // namespace shardtune::data

#pragma once

#include <array>
#include <ctime>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/json_fwd.h"

namespace shardtune::text {

// The files that may have a template under the key `chat_template`. The first that does counts. The last two are a
// processor's, in the order in which transformers prefers them.
inline constexpr std::array kTemplateConfigs = {"tokenizer_config.json", "processor_config.json", "chat_template.json"};

// The keys under which a message may have its reasoning. The first that it has counts.
inline constexpr std::array kReasoningKeys = {"reasoning_content", "thinking", "reasoning"};

// A message's null keys are left out, as in transformers. This value reaches the template as `none` all the same.
Json explicit_none();

// A Jinja chat template, rendered as transformers renders it. Cheap to copy, and safe to use from several threads.
class ChatTemplate {
 public:
  // `origin` names the template in messages. `special_tokens` become variables, such as `bos_token`.
  // A syntax error is an InputError with the template's line.
  ChatTemplate(std::string source, std::string origin, const std::map<std::string, std::string>& special_tokens);

  // A model folder's default template, if it has one: from its .jinja files, or else from `kTemplateConfigs`.
  // If the folder also has one named `tool_use`, that renders whenever `tools` are given.
  static std::optional<ChatTemplate> find(const fs::path& folder,
                                          const std::map<std::string, std::string>& special_tokens);

  // `variables` is an object of further variables, such as `tools`. If the template raises or fails, throws an
  // InputError with the origin, the line and the template's own words.
  std::string render(const Json& messages, bool add_generation_prompt) const;
  std::string render(const Json& messages, bool add_generation_prompt, const Json& variables) const;

  // Stops the clock of `strftime_now` at the start of `date`, written as 2025-05-01, or if that is empty of today.
  // Returns that day, or nothing if the template never asks. Throws InputError if `date` is none.
  std::string fix_date(const std::string& date);

  // With another default template, and the same one for tools.
  ChatTemplate with_source(std::string source) const;

  const std::string& source() const;
  const std::string& origin() const;

 private:
  struct Compiled;
  struct ToolUse;
  const Compiled& choose(bool has_tools) const;

  std::shared_ptr<const Compiled> compiled_;
  std::shared_ptr<ToolUse> tool_use_;
  std::optional<std::tm> moment_;
};

}  // namespace shardtune::text

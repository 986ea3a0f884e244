#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"
#include "data/encode/part_format.h"
#include "data/passage.h"
#include "data/sample.h"
#include "text/tokenizer.h"

namespace shardtune::data {

struct EncodedChat {
  LabelledTokens tokens;                // The sample of the last answer.
  std::vector<LabelledTokens> earlier;  // Those of answers that the template rewrites once the chat goes on.
  std::optional<bool> thinking;         // enable_thinking for the last answer, if it was set.
};

// How text becomes a model's tokens: its tokenizer and the chosen chat template, or none.
// Cheap to copy, and safe to use from several threads.
class ChatFormat {
 public:
  // `choice` is `data.template`: auto, none, a built-in name or a .jinja file. `folder` may lack a tokenizer, as
  // `tokens` data needs none: whatever does need one then throws an InputError.
  static ChatFormat load(const fs::path& folder, const std::string& choice,
                         std::span<const std::string> added_tokens = {}, const Markers& markers = {},
                         const std::string& date = "");

  // The same, but for a model that has no template: its chats then get the plain one.
  ChatFormat for_chats() const;

  // Opens with `text` each chat that has no system message. An empty one changes nothing.
  ChatFormat with_default_system(const std::string& text) const;
  const std::string& default_system() const { return default_system_; }

  // Makes that the default of enable_thinking, unless it is empty.
  ChatFormat with_thinking(std::optional<bool> thinking) const;

  // With the files in that folder, `identity` decides all that this object does.
  const fs::path& folder() const;
  std::string identity() const;

  // The day that the template takes for today: as given, or that of loading. Empty if it writes none.
  const std::string& date() const;

  bool has_tokenizer() const;
  const text::Tokenizer& tokenizer() const;

  // False for `none`, for `auto` on a model without a template, and for a result that was trained in either way.
  bool has_template() const;
  bool has_markers() const;
  bool lacks_template() const;  // Only the second of those cases.

  // Whether another EOS in the tokenizer's files would change how the saved template lays a chat out.
  bool depends_on_eos() const;

  // As `save` writes it. Empty if the model lacks one.
  std::string template_source() const;

  // What a PartFormat takes for tokens, but the tokenizer does not.
  std::vector<std::string> missing_tokens() const;

  // Whether the template has a place for tool calls and their results.
  bool writes_tool_calls() const;

  // Whether, as in torchtune, the answers that a preference's two chats share are trained too.
  bool trains_shared_turns() const;

  // `messages` is a list of objects with a role and a content; `variables` is an object for the template, as with
  // `tools`. Each answer that the rules pick is trained as chat_layout.h says. Throws InputError if the template raises
  // or has no place for something in the chat.
  EncodedChat encode_chat(Json messages, const Json& variables, const ChatRules& rules = {}) const;

  // Ends a chat that has lost its end as the format wants it.
  void close_cut(LabelledTokens& kept) const;

  // Start tokens, text and EOS, all trained.
  LabelledTokens encode_text(std::string_view text) const;
  LabelledTokens encode_passage(std::string_view excerpt, const Passage& passage) const;

  // What a head reads of a chat that ends in a prompt: that text alone, unless there are markers.
  std::vector<TokenId> head_input(const Json& messages) const;

  // What it reads of any other: the rendered chat, or if that drops the system text its last answer's sample.
  std::vector<TokenId> head_input_of_chat(const Json& messages, const Json& variables) const;

  // The tokens that come before the answer to `messages` in training.
  std::vector<TokenId> prompt_after(const Json& messages) const;
  std::vector<TokenId> prompt(std::string_view user_text) const;

  // The same for a chat that may have tools and other `variables`. Throws InputError as encode_chat does.
  std::vector<TokenId> prompt_after(Json messages, const Json& variables) const;

  // Of a lone prompt that has the template's markers around it already, or nothing for any other chat.
  std::optional<std::vector<TokenId>> prompt_as_written(const Json& messages) const;

  // Start tokens and text, with no template.
  std::vector<TokenId> raw_prompt(std::string_view text) const;

  // The tokens that end an answer and a tool call, and EOS, without repeats. Empty if there is no tokenizer.
  std::vector<TokenId> stop_tokens() const;

  // Only a token that is a marker counts.
  std::optional<TokenId> end_of_turn_token() const;

  // The text that ends an answer if it is not a single token, so that no stop token stands for it. Otherwise empty.
  std::string stop_text() const;

  // Writes the tokenizer's files and chat_template.jinja into the existing `folder`, from which transformers and
  // load(folder, "auto") then reproduce this format.
  void save(const fs::path& folder) const;

 private:
  struct Parts;
  explicit ChatFormat(std::shared_ptr<const Parts> parts);

  bool needs_default_system(const Json& messages) const;
  Json opened(Json messages) const;
  void remove_own_markers(Json& messages) const;

  std::shared_ptr<const Parts> parts_;
  std::string default_system_;
  std::optional<bool> thinking_;
};

}  // namespace shardtune::data

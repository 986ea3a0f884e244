#include "data/chat_format.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/answer_locator.h"
#include "data/messages.h"
#include "data/saved_format.h"
#include "data/text_tools.h"
#include "text/chat_template.h"

namespace shardtune::data {
namespace {

std::optional<text::ChatTemplate> choose_template(const fs::path& folder, const std::string& choice,
                                                  const std::map<std::string, std::string>& special_tokens) {
  if (choice == "none") return std::nullopt;
  if (choice == "auto") return text::ChatTemplate::find(folder, special_tokens);
  if (!fs::exists(choice)) {
    throw InputError("data.template is {}, but there is no such file; give auto, none or a .jinja file", choice);
  }
  std::string source = read_file(choice);
  if (!is_utf8(source)) throw InputError("{} is not valid UTF-8; save the template as UTF-8", choice);
  return text::ChatTemplate(std::move(source), choice, special_tokens);
}

TokenId required_eos(const text::Tokenizer& tokenizer) {
  if (const std::optional<TokenId> eos = tokenizer.eos_id()) return *eos;
  throw InputError("the model names no token that ends a text; set eos_token in its tokenizer_config.json");
}

// A text that spells out its BOS does not get a second one.
std::vector<TokenId> with_start_tokens(std::string_view text, const text::Tokenizer& tokenizer) {
  std::vector<TokenId> ids = tokenizer.encode(text);
  const std::vector<TokenId>& start = tokenizer.start_tokens();
  if (std::ranges::mismatch(start, ids).in1 != start.end()) ids.insert(ids.begin(), start.begin(), start.end());
  return ids;
}

EncodedChat encode_without_template(const Json& messages, size_t first_trained, const text::Tokenizer& tokenizer) {
  LabelledTokens tokens;
  if (!messages.empty() && is_answer(messages.front())) tokens.append(tokenizer.start_tokens(), false);
  for (size_t index = 0; const Json& message : messages) {
    const bool is_trained = index++ >= first_trained;
    if (has_tool_calls(message) || !message.at("content").is_string()) {
      throw InputError("tool calls and their results need a chat template; set data.template to a .jinja file");
    }
    const auto& content = message.at("content").get_ref<const std::string&>();
    if (is_answer(message)) {
      const TokenId eos = required_eos(tokenizer);
      tokens.append(tokenizer.encode(content), is_trained);
      tokens.append({&eos, 1}, is_trained);
    } else {
      tokens.append(tokens.input_ids.empty() ? with_start_tokens(content, tokenizer) : tokenizer.encode(content),
                    false);
    }
  }
  return {std::move(tokens)};
}

// Trains every token that holds a byte of `answer`, except a role marker that only swallowed the answer's first spaces.
void train_span(text::TextSpan answer, const text::Encoding& encoding, const text::Tokenizer& tokenizer,
                std::vector<TokenId>& labels) {
  for (size_t i = 0; i < encoding.ids.size() && encoding.spans[i].begin < answer.end; ++i) {
    const text::TextSpan token = encoding.spans[i];
    if (token.begin >= answer.begin || (token.end > answer.begin && !tokenizer.is_special(encoding.ids[i]))) {
      labels[i] = encoding.ids[i];
    }
  }
}

bool names_its_tool_calls(const Json& message, std::string_view written) {
  if (!has_tool_calls(message)) return true;
  return std::ranges::all_of(message.at("tool_calls"), [&](const Json& call) {
    const Json& function = call.contains("function") ? call.at("function") : call;
    if (!function.contains("name") || !function.at("name").is_string()) return true;
    return written.find(function.at("name").get_ref<const std::string&>()) != std::string_view::npos;
  });
}

void check_prompt(std::string_view text) {
  if (!is_utf8(text)) throw InputError("the prompt is not valid UTF-8; check the terminal's encoding");
}

}  // namespace

struct ChatFormat::Parts {
  fs::path folder;
  std::optional<text::Tokenizer> tokenizer;
  std::string why_no_tokenizer;
  std::optional<text::ChatTemplate> chat_template;
  bool uses_models_template = false;

  // A template that the locator cannot follow does no harm until there is a chat to lay out.
  std::optional<AnswerLocator> locator;
  std::string why_no_locator;

  const AnswerLocator& required_locator() const {
    if (!locator) throw InputError("{}", why_no_locator);
    return *locator;
  }

  std::optional<TokenId> end_of_turn_token() const {
    if (!locator || !tokenizer || is_blank(locator->end_of_turn())) return std::nullopt;
    const std::vector<TokenId> ids = tokenizer->encode(locator->end_of_turn());
    return !ids.empty() && tokenizer->is_added(ids.back()) ? std::optional(ids.back()) : std::nullopt;
  }
};

ChatFormat::ChatFormat(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

ChatFormat ChatFormat::load(const fs::path& folder, const std::string& choice,
                            std::span<const std::string> added_tokens) {
  auto parts = std::make_shared<Parts>();
  parts->folder = folder;
  parts->uses_models_template = choice == "auto";
  try {
    parts->tokenizer = text::Tokenizer::load(folder, added_tokens);
  } catch (const InputError& error) {
    if (fs::exists(folder / "tokenizer.json")) throw;
    parts->why_no_tokenizer = error.what();
  }
  const std::optional<text::Tokenizer>& found = parts->tokenizer;
  if (!found) {
    parts->chat_template = choose_template(folder, choice, {});
    return ChatFormat(std::move(parts));
  }
  const text::Tokenizer& tokenizer = *found;
  const std::optional<text::ChatTemplate> chosen = choose_template(folder, choice, tokenizer.special_tokens());
  // The template that save() writes for `none` can only come close to tokenising the parts separately.
  if (chosen && trimmed(chosen->source()) != trimmed(plain_template_source(tokenizer))) {
    parts->chat_template = chosen;
    try {
      parts->locator.emplace(*chosen, tokenizer);
    } catch (const InputError& error) {
      parts->why_no_locator = error.what();
    }
  }
  return ChatFormat(std::move(parts));
}

bool ChatFormat::has_tokenizer() const { return parts_->tokenizer.has_value(); }

const text::Tokenizer& ChatFormat::tokenizer() const {
  const std::optional<text::Tokenizer>& found = parts_->tokenizer;
  if (found) return *found;
  throw InputError("{}", parts_->why_no_tokenizer);
}

bool ChatFormat::has_template() const { return parts_->chat_template.has_value(); }

EncodedChat ChatFormat::encode_chat(const Json& messages, const Json& variables, size_t first_trained) const {
  const std::optional<text::ChatTemplate>& chat_template = parts_->chat_template;
  if (!chat_template) return encode_without_template(messages, first_trained, tokenizer());

  const std::string rendered = chat_template->render(messages, false, variables);
  const text::Encoding encoding = tokenizer().encode_with_spans(rendered);
  const AnswerLocator& locator = parts_->required_locator();
  EncodedChat chat;
  chat.tokens.append(encoding.ids, false);
  for (size_t i = first_trained; i < messages.size(); ++i) {
    if (!is_answer(messages[i])) continue;
    const text::TextSpan answer = locator.locate(messages, variables, rendered, i);
    train_span(answer, encoding, tokenizer(), chat.tokens.labels);
    const std::string_view written = std::string_view(rendered).substr(answer.begin, answer.end - answer.begin);
    chat.has_empty_answer |= trimmed(written) == trimmed(locator.end_of_turn());
    chat.lost_tool_calls |= !names_its_tool_calls(messages[i], written);
  }
  return chat;
}

LabelledTokens ChatFormat::encode_text(std::string_view text) const {
  std::vector<TokenId> ids = with_start_tokens(text, tokenizer());
  ids.push_back(required_eos(tokenizer()));
  return {ids, ids};
}

std::vector<TokenId> ChatFormat::prompt_after(const Json& messages) const {
  for (const Json& message : messages) check_prompt(message.at("content").get_ref<const std::string&>());
  const text::Tokenizer& encoder = tokenizer();
  if (!has_template()) return encode_without_template(messages, messages.size(), encoder).tokens.input_ids;
  return encoder.encode(parts_->required_locator().text_before_answer(messages));
}

std::vector<TokenId> ChatFormat::prompt(std::string_view user_text) const {
  return prompt_after(Json::array({make_message("user", user_text)}));
}

std::vector<TokenId> ChatFormat::raw_prompt(std::string_view text) const {
  check_prompt(text);
  return with_start_tokens(text, tokenizer());
}

std::vector<TokenId> ChatFormat::stop_tokens() const {
  std::vector<TokenId> stops;
  if (!has_tokenizer()) return stops;
  for (const std::optional<TokenId> id : {parts_->end_of_turn_token(), tokenizer().eos_id()}) {
    if (id && std::ranges::count(stops, *id) == 0) stops.push_back(*id);
  }
  return stops;
}

std::string ChatFormat::stop_text() const {
  const std::optional<AnswerLocator>& locator = parts_->locator;
  return locator && !parts_->end_of_turn_token() ? std::string(trimmed(locator->end_of_turn())) : "";
}

void ChatFormat::save(const fs::path& folder) const {
  // Files that name no EOS rely on the defaults of their own class.
  copy_tokenizer_files(parts_->folder, folder, has_tokenizer() && tokenizer().eos_id());
  const fs::path file = folder / "chat_template.jinja";
  if (const std::optional<text::ChatTemplate>& chat_template = parts_->chat_template) {
    write_file_atomically(file, chat_template->source());
    if (parts_->uses_models_template) copy_tool_template(parts_->folder, folder);
  } else if (has_tokenizer()) {
    write_file_atomically(file, plain_template_source(tokenizer()));
  }
}

}  // namespace shardtune::data

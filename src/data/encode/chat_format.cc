#include "data/encode/chat_format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/encode/built_in_templates.h"
#include "data/encode/chat_layout.h"
#include "data/encode/default_system.h"
#include "data/encode/part_template.h"
#include "data/encode/saved_format.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"
#include "text/chat_template.h"

namespace shardtune::data {
namespace {

std::optional<text::ChatTemplate> choose_template(const fs::path& folder, const std::string& choice,
                                                  const std::map<std::string, std::string>& special_tokens) {
  if (choice == "none") return std::nullopt;
  if (choice == "auto") return text::ChatTemplate::find(folder, special_tokens);
  if (!fs::exists(choice)) {
    throw InputError(
        "data.template is {}, but there is no such file; give a .jinja file or one of auto, none, {}, {}, {}", choice,
        kPlainName, kChatMlName, fmt::join(part_format_names(), ", "));
  }
  std::string source = read_file(choice);
  if (!is_utf8(source)) throw InputError("{} is not valid UTF-8; save the template as UTF-8", choice);
  return text::ChatTemplate(std::move(source), choice, special_tokens);
}

// A text that spells out its BOS does not get a second one.
std::vector<TokenId> with_start_tokens(std::vector<TokenId> ids, const text::Tokenizer& tokenizer) {
  const std::vector<TokenId>& start = tokenizer.start_tokens();
  if (std::ranges::mismatch(start, ids).in1 != start.end()) ids.insert(ids.begin(), start.begin(), start.end());
  return ids;
}

void require_only_text(const Json& messages, const Json& variables, const ChatRules& rules) {
  if (!variables.value("documents", Json()).empty())
    throw InputError("the row's documents need a chat template that writes them; set data.template to one");
  for (const Json& message : messages) {
    if (has_tool_calls(message) || !message.at("content").is_string() || variables.contains("tools")) {
      throw InputError(
          "tools, their calls and their results need a chat template; set data.template to a .jinja file, or "
          "data.tools=text");
    }
    if (rules.heeds_weights && (message.contains(kUntrainedParts) || message.contains(kTrainedPrompt))) {
      throw InputError(
          "only a chat template can train a part of a message, or a prompt; set data.template=plain, or "
          "data.message_weights=ignore");
    }
  }
}

// Without a template, reasoning has its place in the text.
void inline_reasoning(Json& messages) {
  const ThoughtMarks marks;
  for (Json& message : messages) {
    if (!is_answer(message) || message.size() == 2) continue;
    const auto [reasoning, content] = split_reasoning(message, /*may_lack_opening=*/false);
    if (reasoning.empty() || content.size() < message.at("content").get_ref<const std::string&>().size()) continue;
    message["content"] = fmt::format("{}\n{}\n{}{}{}", marks.open, reasoning, marks.close, marks.gap, content);
  }
}

void check_markers(const Markers& markers) {
  for (const std::string& part : markers.eos_after) {
    const bool is_part = part == "system" || part == "prompt" || part == "answer";
    const bool is_nothing_alone = part == "nothing" && markers.eos_after.size() == 1;
    if (is_part || is_nothing_alone) continue;
    throw InputError("data.eos_after has {}; give any of system, prompt and answer, or nothing alone", excerpt(part));
  }
  if (!is_utf8(markers.system_start + markers.prompt_start + markers.answer_start))
    throw InputError("a marker is not valid UTF-8; check the terminal's encoding");
}

std::unique_ptr<PartFormat> make_part_format(const NamedPartFormat& named, const text::Tokenizer& tokenizer) {
  if (named.name == kMarkersName) return make_marker_format(named.markers, tokenizer);
  return make_torchtune_format(std::string_view(named.name).substr(kTorchtunePrefix.size()), named.markers, tokenizer);
}

EncodedChat encode_without_template(const Json& messages, const ChatRules& rules, const text::Tokenizer& tokenizer) {
  LabelledTokens tokens;
  if (!messages.empty() && is_answer(messages.front())) tokens.append(tokenizer.start_tokens(), false);
  for (size_t index = 0; const Json& message : messages) {
    const bool is_trained = index++ >= rules.first_trained && is_trained_answer(message, rules.heeds_weights);
    const auto& content = message.at("content").get_ref<const std::string&>();
    const std::vector<TokenId> ids = tokenizer.encode(content);
    if (is_answer(message)) {
      const TokenId eos = required_eos(tokenizer);
      tokens.append(ids, is_trained);
      tokens.append({&eos, 1}, is_trained);
    } else {
      tokens.append(tokens.input_ids.empty() ? with_start_tokens(ids, tokenizer) : ids, false);
    }
  }
  return {std::move(tokens)};
}

// Trains every token that holds a trained byte, except a role marker that only swallowed an answer's first spaces.
LabelledTokens tokens_of(const SampleText& sample, const text::Tokenizer& tokenizer) {
  const text::Encoding encoding = tokenizer.encode_with_spans(sample.text);
  LabelledTokens tokens;
  tokens.append(encoding.ids, /*trained=*/false);
  for (const text::TextSpan span : sample.trained) {
    const auto first = std::ranges::partition_point(
        encoding.spans, [&](text::TextSpan token) { return token.end <= span.begin && token.begin < span.begin; });
    for (size_t i = first - encoding.spans.begin(); i < encoding.ids.size() && encoding.spans[i].begin < span.end;
         ++i) {
      if (encoding.spans[i].begin >= span.begin || !tokenizer.is_special(encoding.ids[i]))
        tokens.labels[i] = encoding.ids[i];
    }
  }
  return tokens;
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
  bool lacks_template = false;
  std::string default_system;  // That of a template which save() wrote, like the next.
  std::optional<bool> thinking;
  std::string given_date;
  std::string date;
  std::vector<std::string> added_tokens;

  NamedPartFormat named;  // Its markers count even without a name, for whether a text ends in EOS.
  std::unique_ptr<PartFormat> part_format;

  // A template that save() wrote stands for the format that it came from, which tokenises the parts separately.
  void choose(const std::string& choice, const text::Tokenizer& encoder) {
    if (std::ranges::count(part_format_names(), choice) > 0) {
      named.name = choice;
      part_format = make_part_format(named, encoder);
      return;
    }
    if (choice == kPlainName || choice == kChatMlName) {
      const std::string source =
          choice == kPlainName ? plain_template_source(encoder) : chatml_template_source(encoder);
      return use({source, choice, encoder.special_tokens()}, encoder);
    }
    const std::optional<text::ChatTemplate> chosen = choose_template(folder, choice, encoder.special_tokens());
    lacks_template = !chosen && choice == "auto";
    if (!chosen) return;
    const SplitTemplate split = split_default_system(chosen->source());
    default_system = split.default_system;
    if (trimmed(split.source) == trimmed(bare_template_source(encoder))) return;
    if (const std::optional<NamedPartFormat> saved = part_format_named_in(split.source);
        saved &&
        trimmed(split.source) == trimmed(part_template_source(*saved, *make_part_format(*saved, encoder), encoder))) {
      if (!named.markers.has_texts() && named.markers.eos_after.empty()) named.markers = saved->markers;
      return choose(saved->name, encoder);
    }
    std::string source = chosen->source();
    thinking = remove_default_thinking(source);
    use(thinking ? chosen->with_source(source) : *chosen, encoder);
  }

  void use(const text::ChatTemplate& chosen, const text::Tokenizer& encoder) {
    chat_template = chosen;
    date = chat_template->fix_date(given_date);
    try {
      layout.emplace(*chat_template, encoder);
    } catch (const InputError& error) {
      why_no_layout = error.what();
    }
  }

  std::string end_of_turn() const {
    return part_format ? part_format->end_of_turn() : layout ? layout->habits().turn.text : "";
  }

  // A template whose answers cannot be found does no harm until there is a chat to lay out.
  std::optional<ChatLayout> layout;
  std::string why_no_layout;

  const ChatLayout& required_layout() const {
    if (!layout) throw InputError("{}", why_no_layout);
    return *layout;
  }

  std::optional<TokenId> last_marker(const std::string& ending) const {
    if (!tokenizer || is_blank(ending)) return std::nullopt;
    const std::vector<TokenId> ids = tokenizer->encode(ending);
    return !ids.empty() && tokenizer->is_added(ids.back()) ? std::optional(ids.back()) : std::nullopt;
  }

  std::optional<TokenId> end_of_turn_token() const { return last_marker(end_of_turn()); }
};

ChatFormat::ChatFormat(std::shared_ptr<const Parts> parts)
    : parts_(std::move(parts)), default_system_(parts_->default_system), thinking_(parts_->thinking) {}

ChatFormat ChatFormat::load(const fs::path& folder, const std::string& choice,
                            std::span<const std::string> added_tokens, const Markers& markers,
                            const std::string& date) {
  check_markers(markers);
  auto parts = std::make_shared<Parts>();
  parts->added_tokens.assign(added_tokens.begin(), added_tokens.end());
  // Where the tokenizer has them already, this changes nothing.
  if (choice == kChatMlName) std::ranges::copy(kChatMlMarkers, std::back_inserter(parts->added_tokens));
  parts->named.markers = markers;
  parts->folder = folder;
  parts->given_date = date;
  parts->uses_models_template = choice == "auto";
  try {
    parts->tokenizer = text::Tokenizer::load(folder, parts->added_tokens, markers.prefix_space);
  } catch (const InputError& error) {
    if (fs::exists(folder / "tokenizer.json")) throw;
    parts->why_no_tokenizer = error.what();
  }
  const bool is_built_in =
      choice == kPlainName || choice == kChatMlName || std::ranges::count(part_format_names(), choice) > 0;
  if (const std::optional<text::Tokenizer>& found = parts->tokenizer) {
    parts->choose(choice, *found);
    if (markers.has_texts() && !parts->part_format) {
      throw InputError("data.system_start, data.prompt_start and data.answer_start need data.template=markers; add it");
    }
  } else if (!is_built_in) {
    parts->chat_template = choose_template(folder, choice, {});
  }
  return ChatFormat(std::move(parts));
}

ChatFormat ChatFormat::for_chats() const {
  if (!lacks_template() || !tokenizer().eos_id()) return *this;
  auto parts = std::make_shared<Parts>();
  parts->folder = parts_->folder;
  parts->added_tokens = parts_->added_tokens;
  parts->named = parts_->named;
  parts->choose(kPlainName, parts->tokenizer.emplace(tokenizer()));
  return ChatFormat(std::move(parts)).with_default_system(default_system_);
}

ChatFormat ChatFormat::with_default_system(const std::string& text) const {
  ChatFormat format = *this;
  if (!text.empty()) format.default_system_ = text;
  return format;
}

ChatFormat ChatFormat::with_thinking(std::optional<bool> thinking) const {
  ChatFormat format = *this;
  if (thinking) format.thinking_ = thinking;
  return format;
}

bool ChatFormat::needs_default_system(const Json& messages) const {
  return !default_system_.empty() && !messages.empty() && !is_system(messages.front()) &&
         messages.front().at("role") != "developer";
}

Json ChatFormat::opened(Json messages) const {
  messages.insert(messages.begin(), make_message("system", default_system_));
  return messages;
}

const fs::path& ChatFormat::folder() const { return parts_->folder; }

std::string ChatFormat::identity() const {
  const std::optional<text::ChatTemplate>& chat_template = parts_->chat_template;
  const std::string source = chat_template ? chat_template->source() : "";
  const Markers& markers = parts_->named.markers;
  const std::optional<bool> space = has_tokenizer() ? tokenizer().prefix_space() : std::nullopt;
  return fmt::format(
      "{}",
      std::tuple(space.has_value(), space == true, has_template(), source, parts_->uses_models_template, parts_->date,
                 parts_->added_tokens, parts_->named.name, markers.system_start, markers.prompt_start,
                 markers.answer_start, markers.eos_after, default_system_, thinking_ ? int{*thinking_} : -1));
}

const std::string& ChatFormat::date() const { return parts_->date; }

bool ChatFormat::has_tokenizer() const { return parts_->tokenizer.has_value(); }

const text::Tokenizer& ChatFormat::tokenizer() const {
  const std::optional<text::Tokenizer>& found = parts_->tokenizer;
  if (found) return *found;
  throw InputError("{}", parts_->why_no_tokenizer);
}

bool ChatFormat::has_template() const { return parts_->chat_template || parts_->part_format; }

bool ChatFormat::lacks_template() const { return parts_->lacks_template; }

bool ChatFormat::depends_on_eos() const {
  return !parts_->chat_template || template_source().find("eos_token") != std::string::npos;
}

std::string ChatFormat::template_source() const {
  const std::optional<text::ChatTemplate>& chat_template = parts_->chat_template;
  if (!chat_template && (!has_tokenizer() || lacks_template())) return "";
  const std::string source = chat_template ? chat_template->source()
                             : parts_->part_format
                                 ? part_template_source(parts_->named, *parts_->part_format, tokenizer())
                                 : bare_template_source(tokenizer());
  return with_default_thinking(data::with_default_system(source, default_system_), thinking_);
}

bool ChatFormat::has_markers() const { return parts_->named.name == kMarkersName; }

std::vector<std::string> ChatFormat::missing_tokens() const {
  std::vector<std::string> tokens;
  if (parts_->part_format) tokens = parts_->part_format->needed_tokens();
  std::erase_if(tokens, [&](const std::string& token) { return tokenizer().find_token(token).has_value(); });
  return tokens;
}

bool ChatFormat::trains_shared_turns() const { return parts_->named.name.starts_with(kTorchtunePrefix); }

bool ChatFormat::writes_tool_calls() const {
  const std::optional<ChatLayout>& layout = parts_->layout;
  return layout && layout->habits().writes_tool_calls;
}

// Text that has its special tokens already does not get them twice.
void ChatFormat::remove_own_markers(Json& messages) const {
  const auto special = [&](const char* role) {
    const auto token = tokenizer().special_tokens().find(role);
    return token == tokenizer().special_tokens().end() ? "" : token->second;
  };
  for (Json& message : messages) {
    if (!is_answer(message) || !message.contains("content") || !message.at("content").is_string()) continue;
    auto& content = message.at("content").get_ref<std::string&>();
    if (is_blank(content) || !has_text(">[]", trimmed(content).substr(trimmed(content).size() - 1))) continue;
    for (const std::string& marker : {special("eos_token"), std::string(trimmed(parts_->end_of_turn()))}) {
      const bool is_marker = marker.starts_with('<') || marker.starts_with('[');
      if (is_marker && trimmed(content).ends_with(marker)) content.resize(content.rfind(marker));
    }
  }
}

EncodedChat ChatFormat::encode_chat(Json messages, const Json& variables, const ChatRules& rules) const {
  remove_own_markers(messages);
  const std::optional<ChatLayout>& layout = parts_->layout;
  const auto question = std::ranges::find_if_not(messages, is_system);
  const auto text_of = [](const Json& message) -> const std::string& {
    return message.at("content").get_ref<const std::string&>();
  };
  const bool opens_with_prompt =
      question != messages.end() && !is_answer(*question) && question->at("content").is_string();
  if (layout && opens_with_prompt && layout->as_it_is(text_of(*question), "")) {
    const bool is_exchange =
        messages.size() == 2 && is_answer(messages[1]) && messages[1].size() == 2 && !variables.contains("tools");
    std::optional<SampleText> sample =
        is_exchange ? layout->as_it_is(text_of(messages[0]), text_of(messages[1])) : std::nullopt;
    if (!sample) {
      throw InputError(
          "the prompt has the template's markers already, which leaves no place for a system text, tools, marks or "
          "further "
          "turns; remove the markers, or those");
    }
    if (rules.trains_prompts) sample->trained = {{0, sample->text.size()}};
    if (rules.first_trained > 1) sample->trained.clear();
    return {tokens_of(*sample, tokenizer())};
  }
  ChatRules own = rules;
  if (needs_default_system(messages)) {
    if (own.first_trained > 0) ++own.first_trained;
    messages = opened(std::move(messages));
  }
  if (!parts_->chat_template) {
    require_only_text(messages, variables, own);
    inline_reasoning(messages);
    if (parts_->part_format) return {parts_->part_format->encode(messages, own, /*as_prompt=*/false)};
    EncodedChat chat = encode_without_template(messages, own, tokenizer());
    if (own.trains_prompts) chat.tokens.labels = chat.tokens.input_ids;
    return chat;
  }
  const LaidOutChat laid_out = parts_->required_layout().lay_out(std::move(messages), variables, own, thinking_);
  EncodedChat chat{.tokens = tokens_of(laid_out.samples.back(), tokenizer()), .thinking = laid_out.thinking};
  for (const SampleText& sample : std::span(laid_out.samples).first(laid_out.samples.size() - 1))
    chat.earlier.push_back(tokens_of(sample, tokenizer()));
  return chat;
}

void ChatFormat::close_cut(LabelledTokens& kept) const {
  if (parts_->part_format) parts_->part_format->close_cut(kept);
}

LabelledTokens ChatFormat::encode_text(std::string_view text) const {
  return encode_passage(text, {0, text.size(), /*is_last=*/true});
}

LabelledTokens ChatFormat::encode_passage(std::string_view excerpt, const Passage& passage) const {
  std::vector<TokenId> ids;
  if (passage.is_first() && passage.is_last) {
    ids = tokenizer().encode(excerpt);
  } else {
    const text::Encoding all = tokenizer().encode_with_spans(excerpt);
    for (size_t i = 0; i < all.ids.size(); ++i) {
      if (all.spans[i].begin >= passage.begin && (passage.is_last || all.spans[i].begin < passage.end))
        ids.push_back(all.ids[i]);
    }
  }
  if (passage.is_first()) ids = with_start_tokens(std::move(ids), tokenizer());
  // Phi-3's own files add no BOS, but torchtune does.
  if (passage.is_first() && parts_->named.name == "torchtune_phi3" && tokenizer().start_tokens().empty()) {
    if (const std::optional<TokenId> bos = tokenizer().find_token("<s>")) ids.insert(ids.begin(), *bos);
  }
  if (passage.is_last && parts_->named.markers.has_eos_after("answer")) {
    const std::optional<TokenId> own = parts_->part_format ? parts_->part_format->end_of_text() : std::nullopt;
    const TokenId end = own ? *own : required_eos(tokenizer());
    if (!trimmed(excerpt).ends_with(tokenizer().token_text(end).value_or("\n"))) ids.push_back(end);
  }
  return {ids, ids};
}

std::vector<TokenId> ChatFormat::head_input(const Json& messages) const {
  return has_markers() ? prompt_after(messages)
                       : raw_prompt(messages.back().at("content").get_ref<const std::string&>());
}

std::vector<TokenId> ChatFormat::head_input_of_chat(const Json& messages, const Json& variables) const {
  std::vector<TokenId> ids = encode_chat(messages, variables, {messages.size()}).tokens.input_ids;
  const std::string system = needs_default_system(messages) ? default_system_ : system_text(messages);
  if (system.empty() || !is_answer(messages.back()) || has_text(tokenizer().decode(ids, false), trimmed(system)))
    return ids;
  return encode_chat(messages, variables, {messages.size() - 1}).tokens.input_ids;
}

std::vector<TokenId> ChatFormat::prompt_after(const Json& messages) const {
  if (needs_default_system(messages)) return prompt_after(opened(messages));
  for (const Json& message : messages) {
    if (message.value("content", Json()).is_string()) check_prompt(message.at("content").get_ref<const std::string&>());
  }
  if (!parts_->chat_template) require_only_text(messages, Json::object(), {});
  const text::Tokenizer& encoder = tokenizer();
  if (parts_->part_format) return parts_->part_format->encode(messages, {}, /*as_prompt=*/true).input_ids;
  if (!has_template()) return encode_without_template(messages, {}, encoder).tokens.input_ids;
  return encoder.encode(parts_->required_layout().prompt_after(messages, thinking_));
}

std::vector<TokenId> ChatFormat::prompt_after(Json messages, const Json& variables) const {
  remove_own_markers(messages);
  if (needs_default_system(messages)) messages = opened(std::move(messages));
  for (Json& message : messages) {
    if (!has_tool_calls(message) && message.at("content").is_null()) message["content"] = "";
  }
  if (parts_->chat_template)
    return tokenizer().encode(parts_->required_layout().whole_prompt_after(std::move(messages), variables, thinking_));
  require_only_text(messages, variables, {.heeds_weights = false});
  inline_reasoning(messages);
  return prompt_after(messages);
}

std::optional<std::vector<TokenId>> ChatFormat::prompt_as_written(const Json& messages) const {
  const std::optional<ChatLayout>& layout = parts_->layout;
  if (!layout || messages.size() != 1 || !messages.front().at("content").is_string()) return std::nullopt;
  const std::optional<SampleText> sample =
      layout->as_it_is(messages.front().at("content").get_ref<const std::string&>(), "");
  if (!sample) return std::nullopt;
  return tokenizer().encode(std::string_view(sample->text).substr(0, sample->trained.front().begin));
}

std::vector<TokenId> ChatFormat::prompt(std::string_view user_text) const {
  return prompt_after(Json::array({make_message("user", user_text)}));
}

std::vector<TokenId> ChatFormat::raw_prompt(std::string_view text) const {
  check_prompt(text);
  return with_start_tokens(tokenizer().encode(text), tokenizer());
}

std::vector<TokenId> ChatFormat::stop_tokens() const {
  std::vector<TokenId> stops;
  if (!has_tokenizer()) return stops;
  const std::optional<ChatLayout>& layout = parts_->layout;
  const std::optional<TokenId> end_of_call = parts_->last_marker(layout ? layout->habits().call.text : "");
  for (const std::optional<TokenId> id : {parts_->end_of_turn_token(), end_of_call, tokenizer().eos_id()}) {
    if (id && std::ranges::count(stops, *id) == 0) stops.push_back(*id);
  }
  return stops;
}

std::optional<TokenId> ChatFormat::end_of_turn_token() const { return parts_->end_of_turn_token(); }

std::string ChatFormat::stop_text() const {
  return parts_->end_of_turn_token() ? "" : std::string(trimmed(parts_->end_of_turn()));
}

void ChatFormat::save(const fs::path& folder) const {
  // Files that name no EOS rely on the defaults of their own class.
  copy_tokenizer_files(parts_->folder, folder, has_tokenizer() && tokenizer().eos_id(), template_source());
  if (parts_->chat_template && parts_->uses_models_template)
    copy_named_templates(parts_->folder, folder, default_system_);
}

}  // namespace shardtune::data

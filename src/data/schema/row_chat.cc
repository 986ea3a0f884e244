#include "data/schema/row_chat.h"

#include <algorithm>

#include "base/spelling.h"
#include "data/read/cells.h"
#include "data/read/json_row.h"
#include "data/schema/messages.h"
#include "data/schema/reasoning.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// Rows often leave out the key of an input or a system text that they do not have.
std::string optional_text(const Json& cells, const std::string& column) {
  const std::optional<std::string> name = column.empty() ? std::nullopt : find_column(cells, column);
  return name ? text_cell(cells, *name) : "";
}

std::string alpaca_prompt(const std::string& instruction, const std::string& input) {
  return fmt::format(
      "Below is an instruction that describes a task{}. Write a response that appropriately completes the "
      "request.\n\n### Instruction:\n{}\n\n{}### Response:\n",
      input.empty() ? "" : ", paired with an input that provides further context", instruction,
      input.empty() ? "" : "### Input:\n" + input + "\n\n");
}

[[noreturn]] void refuse_plain_text(const std::string& column, std::string_view expected) {
  throw InputError("{} is not {} in JSON; name it among the columns of data.prompt, or ignore it with {}",
                   excerpt(column), expected, shell_quote("data.rename=" + column + "=unused"));
}

// What is added is not among the parts that the message marks.
void prepend(Json& message, const std::string& text) {
  message.at("content").get_ref<std::string&>().insert(0, text);
  if (!message.contains(kUntrainedParts)) return;
  for (Json& part : message.at(kUntrainedParts))
    part = {part[0].get<size_t>() + text.size(), part[1].get<size_t>() + text.size()};
}

void add_reasoning(Json& answer, const Json& cells, const Columns& columns) {
  const char* const key = kReasoningKeys.front();
  if (column_key(columns.answer) == key || !columns.rejected.empty()) return;
  if (const std::string reasoning = optional_text(cells, key); !is_blank(reasoning)) answer.emplace(key, reasoning);
}

// Templates expect each inside {"type": "function"}, where ShareGPT and OpenAI's older files list them bare.
Json tools_in(const Json& cell, const std::string& column, bool wraps) {
  if (cell.is_string() && !trimmed(cell.get_ref<const std::string&>()).starts_with('['))
    refuse_plain_text(column, "a list of tools");
  Json tools = as_list(cell, column);
  for (Json& tool : tools) {
    if (tool.is_string()) tool = parse_json_value(tool.get_ref<const std::string&>());
    if (wraps && tool.is_object() && !tool.contains("function")) tool = {{"type", "function"}, {"function", tool}};
  }
  return tools;
}

// A table's cell is always text, and a template takes the text "false" for true.
Json as_variable(const Json& cell) {
  const std::string word =
      cell.is_string() && cell.get_ref<const std::string&>().size() < 8 ? column_key(cell.get<std::string>()) : "";
  return word == "true" || word == "false" ? Json(word == "true") : cell;
}

}  // namespace

// true and false are evident. Other labels may be classes, or may mark a bad answer.
bool is_bad_answer(const Json& cells, const Columns& columns, const DataOptions& options) {
  if (columns.verdict.empty() || columns.task == Task::kUnpaired) return false;
  const Json* cell = find_cell(cells, columns.verdict);
  if (cell == nullptr && options.label.empty())
    cell = find_cell(cells, column_key(columns.verdict) == "label" ? "kto_tag" : "label");
  if (cell == nullptr || is_empty_cell(*cell)) return false;
  const std::string word = column_key(cell->is_string()   ? cell->get<std::string>()
                                      : cell->is_binary() ? ""
                                                          : cell->dump());
  const std::optional<bool> flag = word == "good" || word == "bad" ? word == "good" : as_flag(*cell);
  // Unless data.label names the column, a 0 or 1 may as well be a class.
  const bool is_verdict = word == "true" || word == "false" || !options.label.empty();
  if (flag && is_verdict) return !*flag;
  if (!options.label.empty()) {
    throw InputError(
        "{} is {}, but beside answers data.label takes true or false; for a head add objective.name=classification",
        excerpt(columns.verdict), excerpt(word));
  }
  if (!flag && (options.format != Format::kAuto || columns.answer_was_named)) return false;
  throw InputError(
      "{} is {} beside an answer; add data.label=none to train on every answer{}, or "
      "objective.name=classification to learn the label",
      excerpt(columns.verdict), excerpt(word),
      flag ? fmt::format(", {} to train on the good ones", shell_quote("data.label=" + columns.verdict)) : "");
}

std::string with_replacements(std::string text, const DataOptions& options) {
  for (const std::string& item : options.replace) {
    const auto [old_text, new_text] = old_and_new(item, "data.replace");
    std::string replaced;
    size_t done = 0;
    for (size_t at = 0; (at = text.find(old_text, done)) != std::string::npos; done = at + old_text.size())
      replaced.append(text, done, at - done).append(new_text);
    if (done > 0) text = replaced.append(text, done);
  }
  return text;
}

std::string RowChat::context_in(const Json& cells) const {
  const Json* cell = columns_.context.empty() ? nullptr : find_cell(cells, columns_.context);
  if (cell == nullptr || is_empty_cell(*cell)) return "";
  const std::string separator = unescaped(options_.prompt_separator);
  if (!cell->is_array() || !std::ranges::all_of(*cell, &Json::is_string))
    return optional_text(cells, columns_.context) + separator;
  std::string text;
  for (const Json& passage : *cell) text += passage.get<std::string>() + separator;
  return text;
}

std::string RowChat::prompt_in(const Json& cells, const std::string& column) const {
  std::string prompt = text_cell(cells, column);
  const std::vector<std::string>& more = columns_.more_inputs;
  if (columns_.format == Format::kAlpaca)
    return alpaca_prompt(context_in(cells) + prompt, optional_text(cells, more.empty() ? "input" : more[0]));
  for (size_t i = 0; column == columns_.input && i < more.size(); ++i) {
    const std::string text = options_.skips_empty_cells ? optional_text(cells, more[i]) : text_cell(cells, more[i]);
    const bool joins = !options_.skips_empty_cells || !(prompt.empty() || text.empty());
    prompt += (joins ? unescaped(options_.prompt_separator) : "") + text;
  }
  return prompt.insert(0, context_in(cells));
}

void RowChat::add_context(Json& messages) const {
  const std::string context = context_in(row_.cells);
  const auto question = std::ranges::find(messages, "user", [](const Json& message) { return message.at("role"); });
  if (!context.empty() && question != messages.end()) prepend(*question, context);
}

void RowChat::add_history(Json& messages) const {
  const std::optional<std::string> name = find_column(row_.cells, "history");
  if (!name || *name == columns_.input || *name == columns_.answer ||
      std::ranges::count(columns_.more_inputs, *name) > 0)
    return;
  const Json& cell = row_.cells.at(*name);
  if (cell.is_string() && !is_empty_cell(cell) && !Json::accept(cell.get_ref<const std::string&>())) {
    if (!columns_.input_was_named) refuse_plain_text(*name, "a list of exchanges");
    return;
  }
  Json history = as_list(cell, *name);
  if (!history.empty() && history.front().is_object()) {
    for (Json& message : ChatReader(reader_).read(std::move(history))) messages.push_back(std::move(message));
    return;
  }
  for (const Json& exchange : history) {
    if (!exchange.is_array() || exchange.size() != 2 || !exchange[0].is_string() || !exchange[1].is_string())
      throw InputError(R"("history" has {}; write each exchange as ["prompt", "answer"])", excerpt(exchange.dump()));
    messages.push_back(make_message("user", exchange[0].get_ref<const std::string&>()));
    messages.push_back(make_message("assistant", exchange[1].get_ref<const std::string&>()));
  }
}

Json RowChat::turns_before_answer(const std::string& column) {
  Json messages = Json::array();
  for (const Json& cells : row_.earlier) {
    messages.push_back(make_message("user", prompt_in(cells, columns_.input)));
    Json& answer = messages.emplace_back(make_message("assistant", text_cell(cells, columns_.answer)));
    add_reasoning(answer, cells, columns_);
    if (is_bad_answer(cells, columns_, options_)) answer[kWeight] = 0;
  }
  add_history(messages);
  const bool is_one_cell = columns_.more_inputs.empty() && columns_.format != Format::kText;
  Json own = is_one_cell ? reader_.messages_in(row_.cells, column) : Json();
  has_prompt_messages_ = !own.is_null();
  if (has_prompt_messages_) add_context(own);
  if (!has_prompt_messages_) own = Json::array({make_message("user", prompt_in(row_.cells, column))});
  for (Json& message : own) messages.push_back(std::move(message));
  return messages;
}

Json RowChat::answer_in(const std::string& column) {
  Json messages = reader_.messages_in(row_.cells, column);
  return messages.is_null() ? Json::array({make_message("assistant", text_cell(row_.cells, column))}) : messages;
}

Json RowChat::whole_chat() {
  Json messages = reader_.read(as_list(required_cell(row_.cells, columns_.input), columns_.input));
  add_context(messages);
  Json history = Json::array();
  if (!messages.empty()) add_history(history);
  if (!history.empty())
    messages.insert(messages.begin() + (is_system(messages.front()) ? 1 : 0), history.begin(), history.end());
  return messages;
}

std::string RowChat::system_in(const Json& cells) const {
  if (columns_.system.empty() || !options_.system.empty() || find_column(cells, columns_.system))
    return optional_text(cells, columns_.system);
  const std::string other = column_key(columns_.system) == "system" ? "system_prompt" : "system";
  return other == column_key(columns_.input) ? "" : optional_text(cells, other);
}

// data.system_prompt takes the place of any system turn. The system text of a chain is that of its first row.
void RowChat::add_system_turn(Json& messages) const {
  std::string text = unescaped(options_.system_prompt);
  if (!text.empty()) {
    std::erase_if(messages.get_ref<Json::array_t&>(), is_system);
  } else {
    text = system_in(row_.earlier.empty() ? row_.cells : row_.earlier.front());
    if (std::ranges::any_of(messages, is_system)) {
      if (is_blank(text) || !options_.system.empty() || trimmed(text) == trimmed(system_text(messages))) return;
      throw InputError(
          "the chat has a system message, and a column has another system text; keep one, or set data.system=none");
    }
  }
  if (!text.empty()) messages.insert(messages.begin(), make_message("system", text));
}

// Beside a column of messages all others are variables, except those that would replace what every template is given.
Json RowChat::variables(const text::Tokenizer& tokenizer) const {
  const bool takes_all = columns_.format == Format::kMessages || columns_.format == Format::kShareGpt;
  const auto is_reserved = [&](const std::string& name) {
    return name == "messages" || name == "add_generation_prompt" || tokenizer.special_tokens().contains(name);
  };
  Json variables = Json::object();
  Json arguments = Json::object();
  for (const auto& [name, cell] : row_.cells.get_ref<const Json::object_t&>()) {
    const bool has_role = name == columns_.input || name == columns_.answer || name == columns_.system ||
                          std::ranges::count(columns_.labels, name) > 0 ||
                          std::ranges::count(columns_.more_inputs, name) > 0;
    if (has_role || is_empty_cell(cell) || cell.is_binary()) continue;
    const std::string key = column_key(name);
    if (key == "tools" || key == "functions") {
      Json tools = tools_in(cell, name, key == "functions" || columns_.format == Format::kShareGpt);
      if (!tools.empty()) variables["tools"] = std::move(tools);
    } else if (key == "chat_template_kwargs") {
      arguments = as_object(cell, name);
    } else if (key == "documents") {
      const bool is_text = cell.is_string() && !trimmed(cell.get_ref<const std::string&>()).starts_with('[');
      if (is_text && !columns_.input_was_named) refuse_plain_text(name, "a list of documents");
      if (!is_text) variables[key] = as_list(cell, name);
    } else if (key == kThinkingVariable || (takes_all && !is_reserved(name))) {
      variables[key == kThinkingVariable ? key : name] = as_variable(cell);
    }
  }
  for (const auto& item : arguments.items()) {
    if (!is_reserved(item.key()) && !item.value().is_null()) variables[item.key()] = item.value();
  }
  return variables;
}

// A model cannot learn to call tools that it is not shown, so with calls as text they open the first prompt.
void RowChat::settle_tools(Chat& chat) const {
  chat.has_tools_as_text = reader_.has_calls_as_text();
  const bool has_no_place = columns_.format == Format::kShareGpt && !columns_.writes_tool_calls;
  if (!chat.variables.contains("tools") || !(chat.has_tools_as_text || options_.tools_as_text || has_no_place)) return;
  Json tools = chat.variables.at("tools");
  for (Json& tool : tools) tool = Json(tool.contains("function") ? tool.at("function") : tool);
  chat.variables.erase("tools");
  for (Json& message : chat.messages) {
    if (message.at("role") != "user") continue;
    prepend(message, fmt::format("Tools: {}\n\n", tools.dump()));
    chat.has_tools_as_text = true;
    return;
  }
}

Chat RowChat::complete(Json messages, const text::Tokenizer& tokenizer) const {
  for (Json& message : messages) {
    if (options_.replace.empty() || is_system(message) || !message.value("content", Json()).is_string()) continue;
    Json replaced = with_replacements(message.at("content"), options_);
    if (message.contains(kUntrainedParts) && replaced != message.at("content"))
      throw InputError(
          "data.replace would move the parts of a message that are to be trained; replace the text in the file");
    message["content"] = std::move(replaced);
  }
  if (!messages.empty() && is_answer(messages.back())) add_reasoning(messages.back(), row_.cells, columns_);
  if (!messages.empty()) add_system_turn(messages);
  Chat chat{std::move(messages), variables(tokenizer)};
  settle_tools(chat);
  return chat;
}

}  // namespace shardtune::data

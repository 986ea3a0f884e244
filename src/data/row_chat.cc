#include "data/row_chat.h"

#include <algorithm>

#include "data/cells.h"
#include "data/messages.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// Rows often leave out the key of an input or a system text that they do not have.
std::string optional_text(const Json& cells, const std::string& column) {
  const std::optional<std::string> name = find_column(cells, column);
  return name ? text_cell(cells, *name) : "";
}

std::string alpaca_prompt(const std::string& instruction, const std::string& input) {
  return fmt::format(
      "Below is an instruction that describes a task{}. Write a response that appropriately completes the "
      "request.\n\n### Instruction:\n{}\n\n{}### Response:\n",
      input.empty() ? "" : ", paired with an input that provides further context", instruction,
      input.empty() ? "" : "### Input:\n" + input + "\n\n");
}

}  // namespace

std::string prompt_in(const Json& cells, const Columns& columns, const DataOptions& options) {
  std::string prompt = text_cell(cells, columns.input);
  if (columns.format == Format::kAlpaca)
    return alpaca_prompt(prompt, optional_text(cells, columns.more_inputs.empty() ? "input" : columns.more_inputs[0]));
  for (const std::string& column : columns.more_inputs)
    prompt += unescaped(options.prompt_separator) + text_cell(cells, column);
  return prompt;
}

Json turns_before_answer(const Row& row, const Columns& columns, const DataOptions& options) {
  Json messages = Json::array();
  for (const Json& cells : row.earlier) {
    messages.push_back(make_message("user", prompt_in(cells, columns, options)));
    messages.push_back(make_message("assistant", text_cell(cells, columns.answer)));
  }
  messages.push_back(make_message("user", prompt_in(row.cells, columns, options)));
  return messages;
}

void add_system_turn(Json& messages, const Row& row, const Columns& columns, const DataOptions& options) {
  std::string text = unescaped(options.system_prompt);
  if (!text.empty()) {
    std::erase_if(messages.get_ref<Json::array_t&>(), is_system);
  } else if (!columns.system.empty() && std::ranges::none_of(messages, is_system)) {
    text = optional_text(row.earlier.empty() ? row.cells : row.earlier.front(), columns.system);
  }
  if (!text.empty()) messages.insert(messages.begin(), make_message("system", text));
}

}  // namespace shardtune::data

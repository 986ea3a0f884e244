#include "data/schema/task_columns.h"

#include <algorithm>

#include "data/column_roles.h"
#include "data/read/cells.h"
#include "data/read/json_row.h"
#include "data/schema/conventions.h"
#include "data/schema/messages.h"
#include "data/schema/row_chat.h"
#include "data/schema/verdict.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

[[noreturn]] void refuse_columns(const std::string& file, const Json& row, std::string_view cause,
                                 std::string_view fix) {
  throw InputError("{}: {}. Its columns are {}; {}", file, cause, column_list(row), fix);
}

bool has_column_for(const Json& row, const ColumnRole& role) {
  return !columns_named(row, role.usual_names).empty() || !columns_named(row, role.rare_names).empty();
}

// How the row spells a column or a member of one. Empty if it has none.
std::string spelling_in(const Json& row, const std::string& name) {
  return find_column(row, name).value_or(cell_or_member(row, name).is_null() ? "" : name);
}

bool is_of_prompt(const std::string& column, const Columns& columns) {
  return column == columns.input || std::ranges::count(columns.more_inputs, column) > 0;
}

std::string find_expected(const std::string& file, const Json& row, const Columns& columns,
                          const DataOptions& options) {
  if (options.answer.empty()) return usual_expected(row, columns);
  std::string column = spelling_in(row, options.answer);
  if (column.empty()) {
    refuse_columns(file, row, "there is no answer column named " + excerpt(options.answer),
                   "name the right one, or remove data.answer");
  }
  if (is_of_prompt(column, columns))
    throw InputError("data.prompt and data.answer both name the column {}; change one", excerpt(column));
  return column;
}

// Sets that were made for TRL or verl often keep the question from which their chat in `prompt` was built.
bool has_chat_beside_its_source(const Json& row) {
  const Json* prompt = find_cell(row, "prompt");
  return prompt != nullptr && prompt->is_array() &&
         (columns_named(row, roles::kPrompt.usual_names).size() > 1 || find_column(row, "messages"));
}

// A column with a rare name counts only if it looks the part, and so does one of several with a usual name.
std::string find_verdict(const std::string& file, const Json& row, const DataOptions& options) {
  if (!options.label.empty()) {
    if (const std::optional<std::string> column = find_column(row, options.label)) return *column;
    refuse_columns(file, row, "there is no label column named " + excerpt(options.label), "name the right one");
  }
  const std::vector<std::string> usual = columns_named(row, roles::kVerdict.usual_names);
  const auto is_verdict = [&](const std::string& column) {
    return as_verdict(verdict_word(row.at(column))).has_value();
  };
  const auto is_filled = [&](const std::string& column) { return !is_empty_cell(row.at(column)); };
  std::vector<std::string> found = usual;
  if (usual.empty()) found = columns_named(row, roles::kVerdict.rare_names);
  std::erase_if(found, [&](const std::string& column) { return is_filled(column) && !is_verdict(column); });
  if (found.size() > 1) {
    refuse_columns(
        file, row, fmt::format("both {} and {} could be the label", excerpt(found[0]), excerpt(found[1])),
        fmt::format("add {} or {}", override_for(roles::kVerdict, found[0]), override_for(roles::kVerdict, found[1])));
  }
  if (!found.empty()) return found.front();
  if (!usual.empty()) return usual.front();  // Its first row is refused, with what a label may be.
  refuse_columns(file, row, "kto needs each answer labelled as good or bad, but there is no column named label",
                 "name it with data.label, or for pairs name the answers with data.answer and data.rejected");
}

bool holds_pairs(const Json& row, const DataOptions& options) {
  if (options.format == Format::kPreference || !options.rejected.empty()) return true;
  const bool has_labelled_answer = has_column_for(row, roles::kAnswer) && find_column(row, "label");
  return options.format == Format::kAuto && options.answer.empty() && options.label.empty() && !has_labelled_answer &&
         has_column_for(row, roles::kChosen) && has_column_for(row, roles::kRejected);
}

bool has_answer_to_train(const Row& row, const Columns& columns, const DataOptions& options) {
  if (columns.format == Format::kMessages || columns.format == Format::kShareGpt) {
    const Json messages = RowChat(row, columns, options).whole_chat();
    return !messages.empty() && is_answer(messages.back());
  }
  const auto is_filled = [&](const std::string& name) {
    const Json* cell = find_cell(row.cells, name);
    return cell != nullptr && !is_empty_cell(*cell);
  };
  return std::ranges::any_of(roles::kAnswer.usual_names, is_filled) ||
         std::ranges::any_of(roles::kAnswer.rare_names, is_filled);
}

}  // namespace

Json cell_or_member(const Json& row, const std::string& name) {
  if (const Json* cell = find_cell(row, name)) return *cell;
  const size_t dot = name.find('.');
  const Json* outer = dot == std::string::npos ? nullptr : find_cell(row, name.substr(0, dot));
  if (outer == nullptr) return nullptr;
  // A table's cell can hold an object only as text.
  const bool is_text = outer->is_string() && Json::accept(outer->get_ref<const std::string&>());
  const Json object = is_text ? parse_json_cell(outer->get_ref<const std::string&>()) : *outer;
  return object.is_object() ? cell_or_member(object, name.substr(dot + 1)) : Json();
}

std::string usual_expected(const Json& row, const Columns& columns) {
  for (const std::string& name : roles::kExpected.usual_names) {
    if (std::string column = spelling_in(row, name); !column.empty() && !is_of_prompt(column, columns)) return column;
  }
  return "";
}

Columns choose_prompt_columns(const std::string& file, const Json& first_row, const DataOptions& options) {
  DataOptions asked = options;
  if (options.format == Format::kAuto && options.prompt.empty() && has_chat_beside_its_source(first_row)) {
    asked.format = Format::kPromptAnswer;
    asked.prompt = {"prompt"};
  }
  Columns columns = choose_question_columns(file, first_row, asked);
  columns.task = Task::kPrompts;
  columns.expected = find_expected(file, first_row, columns, options);
  return columns;
}

Columns choose_unpaired_columns(const std::string& file, const Json& first_row, const DataOptions& options) {
  const bool is_pair = holds_pairs(first_row, options);
  if (is_pair && !options.label.empty() && options.label != "none")
    throw InputError("data.label has no effect on preferences, whose chosen answer is the good one; remove it");
  if (!is_pair && (options.label == "none" || !options.more_labels.empty()))
    throw InputError("kto needs one column that labels each answer as good or bad; name it with data.label");
  const std::string verdict = is_pair ? "" : find_verdict(file, first_row, options);

  DataOptions answers = options;
  answers.task = is_pair ? Task::kPreference : Task::kNextToken;
  answers.label = "none";
  // As TRL stores a set that it has tokenised.
  if (!is_pair && options.answer.empty() && !has_column_for(first_row, roles::kAnswer) &&
      find_column(first_row, "completion_ids")) {
    answers.answer = "completion_ids";
    if (answers.prompt.empty()) answers.prompt = {"prompt_ids"};
  }
  const bool is_text = options.format == Format::kText || options.format == Format::kLines ||
                       (options.format == Format::kAuto && options.prompt.empty() && answers.answer.empty() &&
                        has_column_for(first_row, roles::kText) && !has_column_for(first_row, roles::kAnswer));
  Columns columns = is_text && !is_pair && !has_column_for(first_row, roles::kMessages)
                        ? Columns{.format = Format::kText}
                        : choose_columns(file, first_row, answers);
  if (columns.format == Format::kText) {
    refuse_columns(file, first_row, "kto needs a prompt and an answer, and not one text",
                   "name them with data.prompt and data.answer");
  }
  columns.task = Task::kUnpaired;
  columns.verdict = verdict;
  columns.holds_ids |= column_key(columns.answer).ends_with("_ids");
  if (!is_pair) std::erase(columns.ignored, verdict);
  return columns;
}

bool holds_only_prompts(const DataFile& file, const DataOptions& options) {
  if (!options.answer.empty() || !options.rejected.empty() || is_one_text(file, options)) return false;
  std::optional<Columns> columns;
  try {
    for (const std::unique_ptr<Table> table = open_table(file, options); std::optional<Row> row = table->next();) {
      standardise(*row, options);
      if (!columns) {
        const bool has_text = options.prompt.empty() && has_column_for(row->cells, roles::kText);
        if (has_text || has_column_for(row->cells, roles::kChosen)) return false;
        columns = choose_prompt_columns(file.name, row->cells, options);
        if (columns->format == Format::kText || columns->format == Format::kTokens) return false;
      }
      if (has_answer_to_train(*row, *columns, options)) return false;
    }
  } catch (const InputError&) {
    return columns.has_value();  // The reading proper names the first bad row.
  }
  return columns.has_value();
}

}  // namespace shardtune::data

#include "data/schema/columns.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <string_view>
#include <tuple>

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"
#include "data/column_roles.h"
#include "data/read/cells.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

using Names = std::vector<std::string>;

const ColumnRole& input_of(Format format) {
  if (format == Format::kText || format == Format::kLines) return roles::kText;
  if (format == Format::kShareGpt) return roles::kConversations;
  if (format == Format::kAlpaca) return roles::kInstruction;
  if (format == Format::kMessages) return roles::kMessages;
  return format == Format::kTokens ? roles::kInputIds : roles::kPrompt;
}

bool offers(const Json& row, const ColumnRole& role) { return !columns_named(row, role.usual_names).empty(); }

bool offers_rare(const Json& row, const ColumnRole& role) { return !columns_named(row, role.rare_names).empty(); }

class Chooser {
 public:
  Chooser(const std::string& file, const Json& row, const DataOptions& options)
      : file_(file), row_(row), options_(options), prompt_(options.prompt.empty() ? "" : options.prompt.front()) {}

  Columns for_training() const { return completed(choose_main(), /*judges_answers=*/true); }

  Columns for_questions() const {
    return completed(options_.is_labelled() ? choose_text_to_label() : choose_question(), /*judges_answers=*/false);
  }

 private:
  Columns completed(Columns columns, bool judges_answers) const {
    if (options_.prompt.size() > 1) add_further_prompts(columns);
    const std::optional<std::string> input = find_column(row_, "input");
    if (columns.format == Format::kAlpaca && columns.more_inputs.empty() && input && *input != columns.input)
      columns.more_inputs = {*input};
    if (!options_.rejected_prompt.empty()) {
      if (columns.format != Format::kPreference || columns.input.empty() || columns.holds_ids)
        throw InputError("data.rejected_prompt is for preferences with a prompt in text; remove it");
      columns.rejected_prompt = locate(roles::kRejectedPrompt, options_.rejected_prompt, columns.input);
    }
    const bool has_turns = columns.format != Format::kText && columns.format != Format::kTokens && !columns.holds_ids;
    const bool takes_context = has_turns || (columns.format == Format::kText && options_.is_labelled());
    if (prompt_.empty() && takes_context) columns.context = unless_taken({"context"}, columns);
    if (judges_answers && has_turns && !options_.is_labelled() && columns.format != Format::kPreference)
      choose_verdict(columns);
    if (options_.system.empty() && has_turns) {
      columns.system = unless_taken(roles::kSystem.usual_names, columns);
    } else if (!options_.system.empty() && options_.system != "none") {
      const bool is_absent = options_.may_lack_context && !find_column(row_, options_.system);
      columns.system = is_absent ? options_.system : locate(roles::kSystem, options_.system, "");
    }
    columns.has_system = !columns.system.empty() && row_.contains(columns.system);
    return columns;
  }

  // The row's spelling of one of the names, or else the first. Empty if that column has another use.
  std::string unless_taken(const Names& names, const Columns& columns) const {
    const Names found = columns_named(row_, names);
    const std::string name = found.empty() ? names.front() : found.front();
    const bool is_taken =
        name == columns.input || name == columns.answer || name == columns.rejected ||
        std::ranges::count(columns.more_inputs, name) + std::ranges::count(columns.labels, name) > 0 ||
        column_key(name) == column_key(options_.system);
    return is_taken ? "" : name;
  }

  bool names_label() const { return !options_.label.empty() && options_.label != "none"; }

  void choose_verdict(Columns& columns) const {
    if (options_.label == "none") return;
    columns.verdict = names_label() ? locate(roles::kVerdict, options_.label, "")
                                    : unless_taken(roles::kVerdict.usual_names, columns);
  }

  Columns choose_main() const {
    if (options_.is_labelled()) return choose_labelled();
    const Columns columns = choose_unlabelled();
    const bool has_answers =
        columns.format != Format::kText && columns.format != Format::kTokens && columns.format != Format::kPreference;
    if (names_label() && (!has_answers || !options_.more_labels.empty())) refuse_label();
    return columns;
  }

  [[noreturn]] static void refuse_label() {
    throw InputError("data.label is for a head; add objective.name=classification or objective.name=regression");
  }

  Columns choose_unlabelled() const {
    const bool may_have_answers = !options_.answer.empty() || offers(row_, roles::kAnswer) ||
                                  offers(row_, roles::kMessages) || offers(row_, roles::kConversations) ||
                                  find_column(row_, "query");
    if (names_label() && options_.format == Format::kAuto && !may_have_answers) refuse_label();
    Columns columns{.format = options_.format == Format::kAuto ? find_format() : options_.format,
                    .input_was_named = !prompt_.empty(),
                    .answer_was_named = !options_.answer.empty()};
    if (columns.format == Format::kLines) columns.format = Format::kText;
    if (columns.format == Format::kPreference) return choose_preference(columns);
    if (options_.task == Task::kPreference || !options_.rejected.empty()) {
      throw InputError("data.format={} has no rejected answers; remove it, or {}", format_name(columns.format),
                       options_.rejected.empty() ? "set objective.name=auto" : "data.rejected");
    }
    if (columns.format != Format::kPromptAnswer && columns.format != Format::kAlpaca) {
      if (columns.answer_was_named) {
        throw InputError("data.answer has no meaning for data.format={}; remove one of them",
                         format_name(columns.format));
      }
      columns.input = locate(input_of(columns.format), prompt_, "");
      return columns;
    }
    columns.input = locate(input_of(columns.format), prompt_, options_.answer);
    columns.answer = locate(roles::kAnswer, options_.answer, columns.input);
    if (columns.input == columns.answer) {
      throw InputError("data.prompt and data.answer both name the column {}; change one", excerpt(columns.input));
    }
    columns.may_be_alpaca = columns.format == Format::kPromptAnswer && may_be_alpaca();
    return columns;
  }

  // The answer's column, if there is one, is named only so that it gets no other role.
  Columns choose_question() const {
    Columns columns{.format = options_.format == Format::kAuto ? find_question_format() : options_.format,
                    .input_was_named = !prompt_.empty(),
                    .answer_was_named = true};
    if (columns.format == Format::kLines) columns.format = Format::kText;
    const bool is_pair = columns.format == Format::kPreference;
    const ColumnRole& answer = is_pair ? roles::kChosen : roles::kAnswer;
    const Names answers =
        columns_named(row_, options_.answer.empty() ? answer.usual_names : Names{column_key(options_.answer)});
    columns.answer = answers.empty() ? answer.usual_names.front() : answers.front();

    std::vector<const ColumnRole*> inputs = {&input_of(columns.format)};
    if (is_pair) inputs = {&roles::kPromptIds, &roles::kPrompt, &roles::kEarlierTurns};
    if (options_.format == Format::kAuto && columns.format == Format::kPromptAnswer)
      inputs = {&roles::kPrompt, &roles::kPromptIds, &roles::kText};
    const auto input = std::ranges::find_if(
        inputs, [&](const ColumnRole* role) { return offers(row_, *role) || offers_rare(row_, *role); });
    const bool lacks_prompt = input == inputs.end() && prompt_.empty();
    if (lacks_prompt && is_pair && !answers.empty()) return columns;
    columns.input = locate(input == inputs.end() ? input_of(columns.format) : **input, prompt_, columns.answer);
    columns.holds_ids = columns.format == Format::kTokens || holds_ids(columns.input);
    columns.may_be_alpaca = columns.format == Format::kPromptAnswer && may_be_alpaca();
    return columns;
  }

  Format find_question_format() const {
    if (!prompt_.empty()) return chat_format_of(prompt_).value_or(Format::kPromptAnswer);
    const bool is_exchange = offers(row_, roles::kPrompt) && offers(row_, roles::kAnswer);
    if (is_alpaca()) return Format::kAlpaca;
    if (is_exchange && offers(row_, roles::kMessages))
      refuse("it can be read in more than one way", "add data.format=prompt_answer or data.format=messages");
    if (offers(row_, roles::kMessages)) return Format::kMessages;
    if (may_be_alpaca() && (options_.prefers_alpaca || (is_filled("instruction") && is_filled("input"))))
      return Format::kAlpaca;
    if (!is_exchange && offers(row_, roles::kChosen)) return Format::kPreference;
    if (offers(row_, roles::kPrompt)) return Format::kPromptAnswer;
    if (offers(row_, roles::kConversations)) return Format::kShareGpt;
    return offers(row_, roles::kInputIds) ? Format::kTokens : Format::kPromptAnswer;
  }

  void add_further_prompts(Columns& columns) const {
    const bool takes_several = columns.format == Format::kPromptAnswer || columns.format == Format::kText ||
                               (columns.format == Format::kPreference && !columns.holds_ids) ||
                               (columns.format == Format::kAlpaca && options_.prompt.size() == 2);
    if (!takes_several) {
      throw InputError("data.prompt names {} columns, but data.format={} takes {}", options_.prompt.size(),
                       format_name(columns.format), columns.format == Format::kAlpaca ? "two at most" : "one");
    }
    for (const std::string& named : std::span(options_.prompt).subspan(1)) {
      const bool may_be_absent = columns.format == Format::kAlpaca && column_key(named) == "input";
      columns.more_inputs.push_back(may_be_absent ? find_column(row_, named).value_or(named)
                                                  : locate(roles::kPrompt, named, columns.answer));
    }
  }

  bool is_filled(const std::string& name) const {
    const Json* cell = find_cell(row_, name);
    return cell != nullptr && !is_empty_cell(*cell);
  }

  bool may_be_alpaca() const {
    const bool is_left_to_auto = options_.format == Format::kAuto && prompt_.empty();
    const bool has_other_prompt = is_filled("prompt") || is_filled("question");
    const std::string answer = column_key(options_.answer);
    const bool answer_takes_its_column = answer == "input" || answer == "instruction";
    return is_left_to_auto && offers(row_, roles::kInstruction) && !has_other_prompt && !answer_takes_its_column;
  }

  // With no input at all, an instruction is just a prompt. Stanford's own copy has each whole sample in `text` too.
  bool is_alpaca() const {
    if (!may_be_alpaca() || (options_.answer.empty() && !offers(row_, roles::kAnswer))) return false;
    if (options_.answer.empty() && (offers(row_, roles::kMessages) || offers(row_, roles::kInputIds))) return false;
    const bool fills_both = is_filled("instruction") && is_filled("input");
    const bool is_stanfords =
        options_.answer.empty() && find_cell(row_, "input") != nullptr && offers(row_, roles::kText);
    return options_.prefers_alpaca || fills_both || is_stanfords;
  }

  // The format of a named column that holds a chat.
  std::optional<Format> chat_format_of(const std::string& name) const {
    const Json* cell = find_cell(row_, name);
    if (cell == nullptr || cell->is_binary()) return std::nullopt;
    const std::string text = cell->is_string() ? cell->get<std::string>() : cell->dump();
    if (!trimmed(text).starts_with('[')) return std::nullopt;
    const size_t role = text.find(R"("role")");
    const size_t from = text.find(R"("from")");
    if (role == from) return std::nullopt;
    return role < from ? Format::kMessages : Format::kShareGpt;
  }

  Columns choose_preference(Columns columns) const {
    if (options_.task == Task::kNextToken && options_.may_lack_answers) {
      refuse("it holds preferences, but a student learns one answer",
             "distil on the chosen ones with data.format=prompt_answer data.answer=chosen");
    }
    if (options_.task == Task::kNextToken) {
      refuse(
          "it holds preferences, but objective.name is cross_entropy",
          "set objective.name=dpo, or train on the chosen answers with data.format=prompt_answer data.answer=chosen");
    }
    if (options_.answer.empty() && options_.rejected.empty() && !offers(row_, roles::kChosen) &&
        !offers(row_, roles::kRejected)) {
      refuse("a preference has two answers, but there is no chosen answer column and no rejected one",
             "name them with data.answer and data.rejected, or for single answers use objective.name=cross_entropy");
    }
    columns.answer = locate(roles::kChosen, options_.answer, options_.rejected);
    columns.rejected = locate(roles::kRejected, options_.rejected, columns.answer);
    if (columns.answer == columns.rejected)
      throw InputError("data.answer and data.rejected both name the column {}; change one", excerpt(columns.answer));
    columns.holds_ids = holds_ids(columns.answer);
    for (const ColumnRole* role :
         {columns.holds_ids && offers(row_, roles::kPromptIds) ? &roles::kPromptIds : &roles::kPrompt,
          &roles::kEarlierTurns}) {
      if (columns.input.empty() && (columns.input_was_named || offers(row_, *role) || offers_rare(row_, *role)))
        columns.input = locate(*role, prompt_, columns.answer);
    }
    return columns;
  }

  Columns choose_labelled() const {
    const bool names_answers = !options_.answer.empty() || !options_.rejected.empty();
    const bool format_has_answers = options_.format == Format::kPromptAnswer ||
                                    options_.format == Format::kPreference || options_.format == Format::kAlpaca;
    if (names_answers || format_has_answers) {
      throw InputError(
          "a head learns from a text and its label, and has no use for answers; remove data.format, data.answer and "
          "data.rejected, and name the columns with data.prompt and data.label");
    }
    return with_labelled_text(Columns{.format = options_.format, .labels = label_columns()});
  }

  // The labels are only those that the row happens to have.
  Columns choose_text_to_label() const {
    Names labels = options_.label.empty() ? roles::kLabel.usual_names : Names{column_key(options_.label)};
    for (const std::string& name : options_.task == Task::kClass ? options_.more_labels : options_.classes)
      labels.push_back(column_key(name));
    Columns columns{.format = options_.format == Format::kLines ? Format::kText : options_.format,
                    .labels = columns_named(row_, labels)};
    // A list without a header would lose its first row.
    if (columns.labels.empty() && prompt_.empty() && columns.format != Format::kMessages &&
        columns.format != Format::kShareGpt && !offers(row_, roles::kMessages) && !offers(row_, roles::kInputIds))
      locate(roles::kLabelledText, "", "");
    return with_labelled_text(std::move(columns));
  }

  Columns with_labelled_text(Columns columns) const {
    const std::string label = columns.labels.empty() ? "" : columns.labels.front();
    const ColumnRole* role = columns.format == Format::kText ? &roles::kLabelledText : &input_of(columns.format);
    if (options_.format == Format::kAuto) {
      role = &roles::kLabelledText;
      for (const ColumnRole* other : {&roles::kMessages, &roles::kInputIds}) {
        if (!offers(row_, *role) && offers(row_, *other)) role = other;
      }
    }
    Names others = other_columns(label);
    std::erase_if(others, [&](const std::string& name) { return std::ranges::count(columns.labels, name) > 0; });
    columns.input = others.size() == 1 && prompt_.empty() ? others.front() : locate(*role, prompt_, label);
    if (std::ranges::count(columns.labels, columns.input) > 0)
      throw InputError("data.prompt and data.label both name the column {}; change one", excerpt(columns.input));
    if (columns.format != Format::kAuto) return columns;
    const bool is_chat = row_.at(columns.input).is_array() || absl::AsciiStrToLower(columns.input) == "messages";
    columns.format = holds_ids(columns.input) ? Format::kTokens : is_chat ? Format::kMessages : Format::kText;
    return columns;
  }

  // A head with an output for each column names them itself.
  Names label_columns() const {
    Names named = options_.more_labels;
    named.insert(named.begin(), options_.label);
    if (options_.label.empty() && options_.task != Task::kClass && !options_.classes.empty()) named = options_.classes;
    Names found;
    for (const std::string& name : named) {
      const std::string column = locate(roles::kLabel, name, prompt_);
      if (std::ranges::count(found, column) > 0)
        throw InputError("data.label names {} twice; keep one", excerpt(column));
      found.push_back(column);
    }
    return found;
  }

  bool holds_ids(const std::string& column) const {
    const Json& cell = row_.at(column);
    return absl::AsciiStrToLower(column).ends_with("_ids") ||
           (cell.is_array() && !cell.empty() && cell.front().is_number());
  }

  Format find_format() const {
    if (options_.task == Task::kPreference || !options_.rejected.empty()) return Format::kPreference;
    const bool has_prompt = offers(row_, roles::kPrompt);
    const bool has_answer = offers(row_, roles::kAnswer);
    const bool has_pair = offers(row_, roles::kChosen) && offers(row_, roles::kRejected);
    if (is_alpaca()) return Format::kAlpaca;
    if (!options_.answer.empty()) return Format::kPromptAnswer;
    if (!prompt_.empty() && !has_pair && !has_answer) return chat_format_of(prompt_).value_or(Format::kPromptAnswer);
    if (!prompt_.empty()) return has_pair && !has_answer ? Format::kPreference : Format::kPromptAnswer;
    std::vector<Format> fitting;
    if (has_prompt && has_answer) fitting.push_back(Format::kPromptAnswer);
    for (const Format format : {Format::kMessages, Format::kTokens, Format::kText}) {
      if (offers(row_, input_of(format))) fitting.push_back(format);
    }
    if (fitting.size() > 1) {
      Names overrides;
      for (const Format format : fitting) overrides.push_back("data.format=" + format_name(format));
      refuse("it can be read in more than one way", fmt::format("add {}", fmt::join(overrides, " or ")));
    }
    // A file that can be read in another way too needs `objective.name` to be read as preferences.
    if (fitting.empty() && has_pair) return Format::kPreference;
    if (fitting.empty() && offers(row_, roles::kConversations)) return Format::kShareGpt;
    if (fitting.empty() && offers_rare(row_, roles::kText)) return Format::kText;
    if (fitting.empty()) refuse_unknown_shapes(has_prompt || has_answer || offers_rare(row_, roles::kPrompt));
    // With "text" and "answer", say, the text is more likely a prompt than all there is to train.
    if (fitting == std::vector{Format::kText} && (has_prompt || has_answer)) {
      const std::string text = columns_named(row_, roles::kText.usual_names).front();
      refuse("it can be read in more than one way",
             fmt::format("add {} to train on answers, or data.format=text to train on {} alone",
                         override_for(has_prompt ? roles::kAnswer : roles::kPrompt, text), excerpt(text)));
    }
    if (fitting == std::vector{Format::kText} && options_.task == Task::kAuto && options_.label.empty()) {
      for (const std::string& label : columns_named(row_, {"label", "labels", "class", "target"})) {
        refuse(fmt::format("it has {} beside its text", excerpt(label)),
               "add objective.name=classification or objective.name=regression to learn that, or data.format=text to "
               "train on the text alone");
      }
    }
    return fitting.empty() ? Format::kPromptAnswer : fitting.front();
  }

  void refuse_unknown_shapes(bool has_prompt_or_answer) const {
    if (find_cell(row_, "label") != nullptr && !has_prompt_or_answer) {
      refuse("it has labels but no answers", "add objective.name=classification or objective.name=regression");
    }
    if (has_prompt_or_answer) return;
    const std::string first = likeliest(roles::kPrompt, "");
    const std::string second = likeliest(roles::kAnswer, first);
    const std::string fix = second.empty()
                                ? "data.format=text " + override_for(roles::kText, first)
                                : override_for(roles::kPrompt, first) + " " + override_for(roles::kAnswer, second);
    refuse("no column is named as a prompt, an answer, text, messages, conversations or input_ids",
           "name the ones to train on, as in " + fix);
  }

  // `taken` is the format's other column.
  std::string locate(const ColumnRole& role, const std::string& named, const std::string& taken) const {
    if (!named.empty() && row_.contains(named)) return named;
    Names found = columns_named(row_, named.empty() ? role.usual_names : Names{column_key(named)});
    if (named.empty() && found.empty()) found = columns_named(row_, role.rare_names);
    if (named.empty())
      std::erase_if(found,
                    [&](const auto& name) { return absl::AsciiStrToLower(name) == absl::AsciiStrToLower(taken); });
    if (found.empty()) {
      const std::string guess = named.empty() ? likeliest(role, taken) : nearest_word(named, other_columns(taken));
      refuse(fmt::format("there is no {} column named {}", role.what,
                         named.empty() ? fmt::format("{}", fmt::join(role.usual_names, "/")) : excerpt(named)),
             &role == &roles::kSystem ? "name the right one, or set data.system=none"
             : guess.empty()
                 ? "add one, or train on plain text with data.format=text " + override_for(roles::kText, taken)
                 : "name the right one, as in " + override_for(role, guess));
    }
    // Filled columns first, and among equals the most usual name.
    std::ranges::stable_sort(found, {}, [&](const std::string& name) {
      return std::pair(is_empty_cell(row_.at(name)), std::ranges::find(role.usual_names, absl::AsciiStrToLower(name)));
    });
    if (found.size() > 1 && !is_empty_cell(row_.at(found[1]))) refuse_rivals(file_ + ": ", role, found[0], found[1]);
    return found.front();
  }

  Names other_columns(const std::string& taken) const {
    Names names;
    for (const auto& cell : row_.items()) {
      if (!cell.key().empty() && cell.key() != taken) names.push_back(cell.key());
    }
    return names;
  }

  // A column to show in an example: one like "Best Answer", or else the first that does not look like a row number.
  std::string likeliest(const ColumnRole& role, const std::string& taken) const {
    Names names = other_columns(taken);
    std::ranges::stable_sort(names, {}, [&](const std::string& name) {
      const std::string lowered = absl::AsciiStrToLower(name);
      const auto is_inside = [&](const std::string& usual) { return lowered.find(usual) != std::string::npos; };
      const bool is_text_for_label =
          &role == &roles::kLabel && std::ranges::count(roles::kLabelledText.usual_names, lowered) > 0;
      const Json& cell = row_.at(name);
      return std::tuple(is_text_for_label, lowered == "id" || lowered.ends_with("_id"),
                        std::ranges::none_of(role.usual_names, is_inside),
                        &role != &roles::kLabel && !cell.is_string());
    });
    return names.empty() ? "" : names.front();
  }

  [[noreturn]] void refuse(std::string_view cause, std::string_view fix) const {
    throw InputError("{}: {}. Its columns are {}; {}", file_, cause, column_list(row_), fix);
  }

  std::string file_;
  const Json& row_;
  const DataOptions& options_;
  std::string prompt_;  // The first column that data.prompt names.
};

}  // namespace

Columns choose_columns(const std::string& file, const Json& first_row, const DataOptions& options) {
  Columns columns = Chooser(file, first_row, options).for_training();
  columns.holds_ids |= columns.format == Format::kTokens;
  if (columns.format == Format::kTokens || columns.format == Format::kMessages || columns.format == Format::kShareGpt)
    return columns;
  Names taken = {
      "", columns.input, columns.answer, columns.rejected, columns.rejected_prompt, columns.system, columns.context};
  taken.insert(taken.end(), columns.labels.begin(), columns.labels.end());
  if (first_row.contains(columns.verdict) && as_flag(first_row.at(columns.verdict))) taken.push_back(columns.verdict);
  taken.insert(taken.end(), columns.more_inputs.begin(), columns.more_inputs.end());
  for (const std::string& link : {options.parent, options.id_column()}) {
    if (!options.parent.empty()) taken.push_back(find_column(first_row, link).value_or(""));
  }
  for (const char* name : kChatColumns) {
    if (columns.format != Format::kText) taken.push_back(find_column(first_row, name).value_or(""));
  }
  for (const auto& cell : first_row.items()) {
    if (std::ranges::count(taken, cell.key()) == 0) columns.ignored.push_back(cell.key());
  }
  return columns;
}

Columns choose_question_columns(const std::string& file, const Json& first_row, const DataOptions& options) {
  Columns columns = Chooser(file, first_row, options).for_questions();
  columns.holds_ids |= columns.format == Format::kTokens;
  return columns;
}

std::string format_name(Format format) {
  switch (format) {
    case Format::kAuto:
      return "auto";
    case Format::kText:
      return "text";
    case Format::kPromptAnswer:
      return "prompt_answer";
    case Format::kMessages:
      return "messages";
    case Format::kTokens:
      return "tokens";
    case Format::kPreference:
      return "preference";
    case Format::kAlpaca:
      return "alpaca";
    case Format::kShareGpt:
      return "sharegpt";
    case Format::kLines:
      return "lines";
  }
  return "";
}

}  // namespace shardtune::data

#include "data/columns.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

using Names = std::vector<std::string>;

// A column that a format needs: the key that names it, and the names that `auto` looks for.
struct Need {
  std::string_view what;
  std::string_view key;
  Names usual_names;
};

const Need kPrompt = {"prompt", "data.prompt", {"prompt", "question", "instruction", "input"}};
const Need kAnswer = {"answer", "data.answer", {"answer", "response", "output", "completion"}};
const Need kText = {"text", "data.prompt", {"text"}};
const Need kMessages = {"messages", "data.prompt", {"messages"}};
const Need kInputIds = {"token ids", "data.prompt", {"input_ids"}};
const Need kChosen = {"chosen answer", "data.answer", {"chosen", "chosen_ids", "chosen_input_ids"}};
const Need kRejected = {"rejected answer", "data.rejected", {"rejected", "rejected_ids", "rejected_input_ids"}};
const Need kPromptIds = {"prompt", "data.prompt", {"prompt_ids", "prompt_input_ids"}};
const Need kEarlierTurns = {"prompt", "data.prompt", {"conversations", "messages"}};
const Need kLabel = {"label", "data.label", {"label", "labels", "class", "target", "score"}};
const Need kLabelledText = {"text", "data.prompt", {"text", "sentence", "prompt", "question", "instruction", "input"}};

const Need& input_of(Format format) {
  if (format == Format::kText) return kText;
  if (format == Format::kMessages) return kMessages;
  return format == Format::kTokens ? kInputIds : kPrompt;
}

Names columns_named(const Json& row, const Names& lower_case_names) {
  Names found;
  for (const auto& cell : row.items()) {
    if (std::ranges::count(lower_case_names, lower_case(cell.key())) > 0) found.push_back(cell.key());
  }
  return found;
}

bool offers(const Json& row, const Need& need) { return !columns_named(row, need.usual_names).empty(); }

std::string override_for(const Need& need, const std::string& column) {
  return fmt::format("{}={}", need.key, shell_quote(column));
}

[[noreturn]] void refuse_rivals(std::string_view place, const Need& need, const std::string& one,
                                const std::string& other) {
  throw InputError(
      "{}both {} and {} could be the {}; to use one and ignore the other add {} or {}, and to use both "
      "join them in one column",
      place, excerpt(one), excerpt(other), need.what, override_for(need, one), override_for(need, other));
}

class Chooser {
 public:
  Chooser(const fs::path& file, const Json& row, const DataOptions& options)
      : file_(file.string()), row_(row), options_(options) {}

  Columns choose() const {
    if (options_.is_labelled()) return choose_labelled();
    if (!options_.label.empty())
      throw InputError("data.label is for a head; add objective.name=classification or objective.name=regression");
    Columns columns{.format = options_.format == Format::kAuto ? find_format() : options_.format,
                    .input_was_named = !options_.prompt.empty(),
                    .answer_was_named = !options_.answer.empty()};
    if (columns.format == Format::kPreference) return choose_preference(columns);
    if (options_.task == Task::kPreference || !options_.rejected.empty()) {
      throw InputError("data.format={} has no rejected answers; remove it, or {}", format_name(columns.format),
                       options_.rejected.empty() ? "set objective.name=auto" : "data.rejected");
    }
    if (columns.format != Format::kPromptAnswer) {
      if (columns.answer_was_named) {
        throw InputError("data.answer has no meaning for data.format={}; remove one of them",
                         format_name(columns.format));
      }
      columns.input = find_column(input_of(columns.format), options_.prompt, "");
      return columns;
    }
    columns.input = find_column(kPrompt, options_.prompt, options_.answer);
    columns.answer = find_column(kAnswer, options_.answer, columns.input);
    if (columns.input == columns.answer) {
      throw InputError("data.prompt and data.answer both name the column {}; change one", excerpt(columns.input));
    }
    return columns;
  }

 private:
  Columns choose_preference(Columns columns) const {
    if (options_.task == Task::kNextToken) {
      refuse(
          "it holds preferences, but objective.name is cross_entropy",
          "set objective.name=dpo, or train on the chosen answers with data.format=prompt_answer data.answer=chosen");
    }
    if (options_.answer.empty() && options_.rejected.empty() && !offers(row_, kChosen) && !offers(row_, kRejected)) {
      refuse("a preference has two answers, but there is no chosen answer column and no rejected one",
             "name them with data.answer and data.rejected, or for single answers use objective.name=cross_entropy");
    }
    columns.answer = find_column(kChosen, options_.answer, options_.rejected);
    columns.rejected = find_column(kRejected, options_.rejected, columns.answer);
    if (columns.answer == columns.rejected)
      throw InputError("data.answer and data.rejected both name the column {}; change one", excerpt(columns.answer));
    columns.holds_ids = holds_ids(columns.answer);
    for (const Need* need : {columns.holds_ids && offers(row_, kPromptIds) ? &kPromptIds : &kPrompt, &kEarlierTurns}) {
      if (columns.input.empty() && (columns.input_was_named || offers(row_, *need)))
        columns.input = find_column(*need, options_.prompt, columns.answer);
    }
    return columns;
  }

  Columns choose_labelled() const {
    if (!options_.answer.empty() || !options_.rejected.empty() || options_.format == Format::kPromptAnswer ||
        options_.format == Format::kPreference) {
      throw InputError(
          "a head learns from a text and its label, and has no use for answers; remove data.format, data.answer and "
          "data.rejected, and name the columns with data.prompt and data.label");
    }
    Columns columns{.format = options_.format, .label = find_column(kLabel, options_.label, options_.prompt)};
    const Need* need = options_.format == Format::kText ? &kLabelledText : &input_of(options_.format);
    if (options_.format == Format::kAuto) {
      need = &kLabelledText;
      for (const Need* other : {&kMessages, &kInputIds}) {
        if (!offers(row_, *need) && offers(row_, *other)) need = other;
      }
    }
    const Names others = other_columns(columns.label);
    columns.input = others.size() == 1 && options_.prompt.empty() ? others.front()
                                                                  : find_column(*need, options_.prompt, columns.label);
    if (columns.input == columns.label)
      throw InputError("data.prompt and data.label both name the column {}; change one", excerpt(columns.input));
    if (columns.format != Format::kAuto) return columns;
    const bool is_chat = row_.at(columns.input).is_array() || lower_case(columns.input) == "messages";
    columns.format = holds_ids(columns.input) ? Format::kTokens : is_chat ? Format::kMessages : Format::kText;
    return columns;
  }

  bool holds_ids(const std::string& column) const {
    const Json& cell = row_.at(column);
    return lower_case(column).ends_with("_ids") || (cell.is_array() && !cell.empty() && cell.front().is_number());
  }

  Format find_format() const {
    if (options_.task == Task::kPreference || !options_.rejected.empty()) return Format::kPreference;
    const bool has_prompt = offers(row_, kPrompt);
    const bool has_answer = offers(row_, kAnswer);
    const bool has_pair = offers(row_, kChosen) && offers(row_, kRejected);
    if (!options_.answer.empty()) return Format::kPromptAnswer;
    if (!options_.prompt.empty()) return has_pair && !has_answer ? Format::kPreference : Format::kPromptAnswer;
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
    if (fitting.empty()) refuse_unknown_shapes(has_prompt || has_answer);
    // With "text" and "answer", say, the text is more likely a prompt than all there is to train.
    if (fitting == std::vector{Format::kText} && (has_prompt || has_answer)) {
      const std::string text = columns_named(row_, kText.usual_names).front();
      refuse("it can be read in more than one way",
             fmt::format("add {} to train on answers, or data.format=text to train on {} alone",
                         override_for(has_prompt ? kAnswer : kPrompt, text), excerpt(text)));
    }
    return fitting.empty() ? Format::kPromptAnswer : fitting.front();
  }

  void refuse_unknown_shapes(bool has_prompt_or_answer) const {
    if (find_cell(row_, "conversations") != nullptr) {
      refuse("the ShareGPT format is not supported",
             R"(write each chat as "messages", with a "role" and a "content" for each turn)");
    }
    if (find_cell(row_, "label") != nullptr && !has_prompt_or_answer) {
      refuse("it has labels but no answers", "add objective.name=classification or objective.name=regression");
    }
    if (has_prompt_or_answer) return;
    const std::string first = likeliest(kPrompt, "");
    const std::string second = likeliest(kAnswer, first);
    const std::string fix = second.empty() ? "data.format=text " + override_for(kText, first)
                                           : override_for(kPrompt, first) + " " + override_for(kAnswer, second);
    refuse("no column is named as a prompt, an answer, text, messages or input_ids",
           "name the ones to train on, as in " + fix);
  }

  // `taken` is the format's other column.
  std::string find_column(const Need& need, const std::string& named, const std::string& taken) const {
    if (!named.empty() && row_.contains(named)) return named;
    Names found = columns_named(row_, named.empty() ? need.usual_names : Names{lower_case(named)});
    if (named.empty()) std::erase_if(found, [&](const auto& name) { return lower_case(name) == lower_case(taken); });
    if (found.empty()) {
      const std::string guess = named.empty() ? likeliest(need, taken) : nearest_word(named, other_columns(taken));
      refuse(fmt::format("there is no {} column named {}", need.what,
                         named.empty() ? fmt::format("{}", fmt::join(need.usual_names, "/")) : excerpt(named)),
             guess.empty() ? "add one, or train on plain text with data.format=text " + override_for(kText, taken)
                           : "name the right one, as in " + override_for(need, guess));
    }
    // Filled columns first, and among equals the most usual name.
    std::ranges::stable_sort(found, {}, [&](const std::string& name) {
      return std::pair(is_empty_cell(row_.at(name)), std::ranges::find(need.usual_names, lower_case(name)));
    });
    if (found.size() > 1 && !is_empty_cell(row_.at(found[1]))) refuse_rivals(file_ + ": ", need, found[0], found[1]);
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
  std::string likeliest(const Need& need, const std::string& taken) const {
    Names names = other_columns(taken);
    std::ranges::stable_sort(names, {}, [&](const std::string& name) {
      const std::string lowered = lower_case(name);
      const auto is_inside = [&](const std::string& usual) { return lowered.find(usual) != std::string::npos; };
      const bool is_text_for_label = &need == &kLabel && std::ranges::count(kLabelledText.usual_names, lowered) > 0;
      return std::tuple(is_text_for_label, lowered == "id" || lowered.ends_with("_id"),
                        std::ranges::none_of(need.usual_names, is_inside));
    });
    return names.empty() ? "" : names.front();
  }

  [[noreturn]] void refuse(std::string_view cause, std::string_view fix) const {
    const auto is_offered = [&](const Need* need) { return offers(row_, *need); };
    const bool may_be_title =
        lower_case(file_).ends_with(".csv") &&
        std::ranges::none_of(std::array{&kLabelledText, &kAnswer, &kMessages, &kInputIds, &kChosen, &kLabel},
                             is_offered);
    throw InputError("{}: {}. Its columns are {}; {}{}", file_, cause, column_list(row_), fix,
                     may_be_title ? " (the first line must be the header, not a title)" : "");
  }

  std::string file_;
  const Json& row_;
  const DataOptions& options_;
};

void check_passed_over(const Json& row, const Columns& columns, const Need& need, const std::string& chosen) {
  for (const std::string& name : columns_named(row, need.usual_names)) {
    if (name != columns.input && name != columns.answer && !is_empty_cell(row.at(name))) {
      refuse_rivals("", need, chosen, name);
    }
  }
}

}  // namespace

Columns choose_columns(const fs::path& file, const Json& first_row, const DataOptions& options) {
  Columns columns = Chooser(file, first_row, options).choose();
  columns.holds_ids |= columns.format == Format::kTokens;
  if (columns.format == Format::kTokens || columns.format == Format::kMessages) return columns;
  Names taken = {"", columns.input, columns.answer, columns.rejected, columns.label};
  if (columns.format == Format::kPreference) taken.emplace_back("tools");
  for (const auto& cell : first_row.items()) {
    if (std::ranges::count(taken, cell.key()) == 0) columns.ignored.push_back(cell.key());
  }
  return columns;
}

void check_passed_over_columns(const Json& row, const Columns& columns) {
  const bool has_prompt = columns.format == Format::kPromptAnswer ||
                          (columns.format == Format::kPreference && !columns.holds_ids && !columns.input.empty());
  if (has_prompt && !columns.input_was_named) check_passed_over(row, columns, kPrompt, columns.input);
  if (columns.format == Format::kPromptAnswer && !columns.answer_was_named)
    check_passed_over(row, columns, kAnswer, columns.answer);
}

const Json* find_cell(const Json& row, const std::string& name) {
  const Names found = columns_named(row, {name});
  return found.empty() ? nullptr : &row.at(found.front());
}

bool is_empty_cell(const Json& cell) {
  return cell.is_null() || (cell.is_string() && is_blank(cell.get_ref<const std::string&>()));
}

std::string column_list(const Json& row) {
  Names names;
  for (const auto& cell : row.items()) names.push_back(excerpt(cell.key()));
  return names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", "));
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
  }
  return "";
}

}  // namespace shardtune::data

#include "data/store/reading.h"

#include <algorithm>

#include "base/error.h"
#include "base/spelling.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kIgnoredColumnsShown = 6;
constexpr size_t kMostNotes = 8;

bool is_chat(const Columns& columns) { return columns.format != Format::kText && !columns.holds_ids; }

std::string prompt_columns(const Columns& columns) {
  std::string text = columns.format == Format::kAlpaca ? "alpaca prompts" : "prompts";
  text += " from " + (columns.are_lines ? "lines" : excerpt(columns.input.empty() ? columns.answer : columns.input));
  for (const std::string& column : columns.more_inputs) text += " + " + excerpt(column);
  return columns.expected.empty() ? text : text + ", expecting " + excerpt(columns.expected);
}

std::string sample_columns(const Columns& columns, const DataOptions& options) {
  std::string text = format_name(options.format == Format::kLines ? Format::kLines : columns.format);
  if (!columns.input.empty() && columns.input != format_name(columns.format)) text += " from " + excerpt(columns.input);
  for (const std::string& column : columns.more_inputs) text += " + " + excerpt(column);
  if (columns.format == Format::kPreference) {
    text += fmt::format("{} {} over {}", columns.input.empty() ? " of" : ",", excerpt(columns.answer),
                        excerpt(columns.rejected));
  } else if (!columns.answer.empty()) {
    text += " and " + excerpt(columns.answer);
  }
  for (size_t i = 0; i < columns.labels.size(); ++i)
    text += (i == 0 ? ", labelled by " : " and ") + excerpt(columns.labels[i]);
  if (columns.task == Task::kUnpaired && !columns.verdict.empty()) text += ", labelled by " + excerpt(columns.verdict);
  return text;
}

std::string summary_of(const Columns& columns, const DataOptions& options, const ChatFormat& format) {
  std::string text = columns.task == Task::kPrompts ? prompt_columns(columns) : sample_columns(columns, options);
  if (columns.has_system) text += ", system text from " + excerpt(columns.system);
  if (!options.parent.empty()) text += ", chained by " + excerpt(options.parent);
  for (size_t i = 0; i < std::min(columns.ignored.size(), kIgnoredColumnsShown); ++i)
    text += (i == 0 ? ", ignoring " : ", ") + excerpt(columns.ignored[i]);
  if (columns.ignored.size() > kIgnoredColumnsShown) text += ", ...";
  return is_chat(columns) && !format.has_template() ? text + "; no chat template" : text;
}

void check_prompt_settings(const DataOptions& options) {
  const auto refuse_if = [](bool is_idle, std::string_view key, std::string_view why) {
    if (is_idle) throw InputError("{} has no effect on prompts, {}; remove it", key, why);
  };
  refuse_if(options.keeps_end, "data.keep", "as a long one is skipped and never cut");
  refuse_if(options.train_on == TrainOn::kAll, "data.train_on", "of which only the model's completions are trained");
  refuse_if(!options.label.empty() && options.label != "none", "data.label", "whose expected answer data.answer names");
}

template <typename T>
void keep_if_shared(T& own, const T& other) {
  if (own != other) own = T();
}

}  // namespace

void check_settings_apply(const Columns& columns, const DataOptions& options, const ChatFormat& format) {
  const auto refuse_if = [&](bool is_idle, std::string_view key) {
    if (!is_idle) return;
    throw InputError("{} has no effect on {}{}; remove it", key, columns.labels.empty() ? "" : "a head with ",
                     columns.holds_ids ? "token ids" : "data.format=" + format_name(columns.format));
  };
  if (columns.task == Task::kPrompts) check_prompt_settings(options);
  const bool is_head = !columns.labels.empty();
  const bool has_turns = is_chat(columns) || (is_head && !columns.holds_ids && format.has_markers());
  refuse_if(!has_turns && columns.has_system, "data.system");
  refuse_if(!has_turns && !options.system_prompt.empty(), "data.system_prompt");
  refuse_if(!options.parent.empty() && (columns.answer.empty() || columns.input.empty() || columns.holds_ids),
            "data.parent");
  refuse_if(columns.holds_ids && !options.replace.empty(), "data.replace");
  refuse_if(!has_turns && options.tools_as_text, "data.tools");
  if (options.parent.empty() && options.skip_parent + options.random_parent > 0)
    throw InputError("data.skip_parent and data.random_parent are for chains; add data.parent, or remove them");
  refuse_if(options.train_on == TrainOn::kLastAnswer && !is_chat(columns) && !is_head, "data.train_on");
  refuse_if(options.train_on == TrainOn::kAll && columns.holds_ids, "data.train_on");
  const bool takes_eos_after = format.has_markers() || (columns.format == Format::kText && !is_head);
  if (!options.markers.eos_after.empty() && !takes_eos_after)
    throw InputError("data.eos_after is for texts and for data.template=markers; remove it");
}

Reading reading_of(const Columns& columns, const DataOptions& options, const ChatFormat& format,
                   std::vector<std::string> notes) {
  for (const std::string& column : columns.ignored) {
    if (columns.answer.empty()) break;
    if (column_key(column) == "parent_id")
      notes.push_back(fmt::format("data.parent={} would join its rows into chats", shell_quote(column)));
  }
  std::vector<std::string> prompt = columns.more_inputs;
  if (!columns.input.empty()) prompt.insert(prompt.begin(), columns.input);
  // Naming the format or the column of a text file's lines would have it read as a table.
  if (columns.are_lines) prompt.clear();
  const Format as_named = options.format == Format::kLines || columns.are_lines ? options.format : columns.format;
  const bool has_verdict = columns.task == Task::kUnpaired && !columns.verdict.empty();
  return {summary_of(columns, options, format),
          std::move(notes),
          as_named,
          prompt,
          columns.task == Task::kPrompts ? "" : columns.answer,
          columns.rejected,
          has_verdict ? std::vector{columns.verdict} : columns.labels,
          is_chat(columns)};
}

void merge(const Reading& file, Reading& set) {
  if (set.summary.empty()) {
    set = file;
    return;
  }
  if (set.summary.find(file.summary) == std::string::npos) set.summary += "; also " + file.summary;
  for (const std::string& note : file.notes) {
    if (set.notes.size() < kMostNotes && std::ranges::count(set.notes, note) == 0) set.notes.push_back(note);
  }
  set.has_chats |= file.has_chats;
  keep_if_shared(set.format, file.format);
  keep_if_shared(set.prompt, file.prompt);
  keep_if_shared(set.answer, file.answer);
  keep_if_shared(set.rejected, file.rejected);
  keep_if_shared(set.labels, file.labels);
}

}  // namespace shardtune::data

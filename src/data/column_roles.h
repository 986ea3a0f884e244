#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "data/options.h"

// The parts that a column can play, and the names by which `auto` knows each. A reader finds a table's header by them,
// and schema/ a file's format.
namespace shardtune::data {

struct ColumnRole {
  std::string_view what;  // For messages.
  std::string_view key;   // The recipe's key that names the column.
  std::vector<std::string> usual_names;
  std::vector<std::string> rare_names;  // For a row that has none of those.
};

namespace roles {

inline const ColumnRole kPrompt = {
    "prompt", "data.prompt", {"prompt", "question", "instruction", "input"}, {"query", "problem"}};
inline const ColumnRole kAnswer = {
    "answer", "data.answer", {"answer", "response", "output", "completion"}, {"solution", "target", "targets"}};
inline const ColumnRole kText = {"text", "data.prompt", {"text"}, {"segments"}};
inline const ColumnRole kMessages = {"messages", "data.prompt", {"messages"}};
inline const ColumnRole kConversations = {"conversations", "data.prompt", {"conversations", "conversation"}};
inline const ColumnRole kInstruction = {"instruction", "data.prompt", {"instruction"}};
inline const ColumnRole kSystem = {"system", "data.system", {"system", "system_prompt"}};
inline const ColumnRole kInputIds = {"token ids", "data.prompt", {"input_ids"}};
inline const ColumnRole kChosen = {"chosen answer", "data.answer", {"chosen", "chosen_ids", "chosen_input_ids"}};
inline const ColumnRole kRejected = {
    "rejected answer", "data.rejected", {"rejected", "rejected_ids", "rejected_input_ids"}};
inline const ColumnRole kPromptIds = {"prompt", "data.prompt", {"prompt_ids", "prompt_input_ids"}};
inline const ColumnRole kEarlierTurns = {"prompt", "data.prompt", {"conversations", "messages"}};
inline const ColumnRole kLabel = {"label", "data.label", {"label", "labels", "class", "target", "score"}};
inline const ColumnRole kRejectedPrompt = {"rejected prompt", "data.rejected_prompt", {}};
inline const ColumnRole kVerdict = {
    "label", "data.label", {"label", "kto_tag"}, {"feedback", "rating", "thumbs", "vote", "desirable", "score"}};
// Of a prompt that is to be completed. The first that a row has counts: a bare result goes before a worked one.
inline const ColumnRole kExpected = {
    "answer",
    "data.answer",
    {"reward_model.ground_truth", "ground_truth", "final_answer", "answer", "solution", "target", "targets", "response",
     "output", "completion", "chosen", "completion_ids", "chosen_ids"}};
inline const ColumnRole kLabelledText = {
    "text", "data.prompt", {"text", "sentence", "prompt", "question", "instruction", "input"}, {"query"}};

}  // namespace roles

// The names, as column_key gives them, by which to know a table's header.
std::vector<std::string> wanted_columns(const DataOptions& options);

// The row's columns that have one of these names in any case, as the row spells them.
std::vector<std::string> columns_named(const Json& row, const std::vector<std::string>& lower_case_names);

// What gives `column` the role on a command line, as in data.prompt=question.
std::string override_for(const ColumnRole& role, const std::string& column);

// Throws the InputError for two columns that both fit a role. `place` opens its message.
[[noreturn]] void refuse_rivals(std::string_view place, const ColumnRole& role, const std::string& one,
                                const std::string& other);

}  // namespace shardtune::data

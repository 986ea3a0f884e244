#include "generate/completion_text.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace shardtune::generate {
namespace {

// What half a character decodes to, until the next token completes it.
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

std::string_view without_half_character(std::string_view text) {
  while (text.ends_with(kReplacement)) text.remove_suffix(kReplacement.size());
  return text;
}

}  // namespace

std::vector<int32_t> configured_stop_tokens(const fs::path& folder) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!fs::exists(folder / name)) continue;
    const Json settings = read_json_object(folder / name);
    Json ids = settings.value("eos_token_id", Json());
    // A model that also sees or hears may name them only in the settings of its text model.
    if (const Json text = settings.value("text_config", Json()); ids.is_null() && text.is_object())
      ids = text.value("eos_token_id", Json());
    if (ids.is_null()) continue;
    // A lone number iterates as a list of one.
    if (!std::ranges::all_of(ids, &Json::is_number_integer)) {
      throw InputError("{}: `eos_token_id` is {} but must be a token id or a list of them", (folder / name).string(),
                       ids.dump());
    }
    return {ids.begin(), ids.end()};
  }
  return {};
}

CompletionText::CompletionText(data::ChatFormat format, const fs::path& model_folder)
    : format_(std::move(format)), stop_tokens_(format_.stop_tokens()) {
  for (const int32_t id : configured_stop_tokens(model_folder)) {
    if (std::ranges::find(stop_tokens_, id) == stop_tokens_.end()) stop_tokens_.push_back(id);
  }
  if (!format_.stop_text().empty()) stop_texts_.push_back(format_.stop_text());
}

CompletionText CompletionText::stopping_at(std::span<const std::string> stop_strings) const {
  CompletionText sooner = *this;
  for (const std::string& text : stop_strings) {
    // Special tokens never show in the decoded text.
    const std::optional<int32_t> id = format_.tokenizer().find_token(text);
    if (id && format_.tokenizer().is_special(*id)) sooner.stop_tokens_.push_back(*id);
    sooner.stop_texts_.push_back(text);
  }
  return sooner;
}

size_t CompletionText::Decoded::whole_characters() const { return without_half_character(text).size(); }

CompletionText::Decoded CompletionText::decode(std::span<const int32_t> completion,
                                               std::span<const int32_t> context) const {
  const text::Tokenizer& tokenizer = format_.tokenizer();
  std::vector<int32_t> ids(context.begin(), context.end());
  ids.insert(ids.end(), completion.begin(), completion.end());
  const std::string whole = tokenizer.decode(ids, /*skip_special=*/true);
  const size_t start = std::min(tokenizer.decode(context, /*skip_special=*/true).size(), whole.size());

  const std::string_view sure = without_half_character(whole);
  size_t end = std::string::npos;
  size_t settled = sure.size();
  for (const std::string_view stop : stop_texts_) {
    end = std::min(end, whole.find(stop, start - std::min(start, stop.size() - 1)));
    size_t begun = stop.size();
    while (!sure.ends_with(stop.substr(0, begun))) --begun;
    settled = std::min(settled, sure.size() - begun);
  }
  const auto own_bytes = [&](size_t position) { return std::max(position, start) - start; };
  if (end == std::string::npos) return {whole.substr(start), own_bytes(settled), false};
  return {whole.substr(start, own_bytes(end)), own_bytes(end), true};
}

}  // namespace shardtune::generate

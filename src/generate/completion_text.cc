#include "generate/completion_text.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace shardtune::generate {
namespace {

// What half a character decodes to, until the next token completes it.
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

std::vector<int32_t> configured_stop_tokens(const fs::path& folder) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!fs::exists(folder / name)) continue;
    const Json ids = read_json_object(folder / name).value("eos_token_id", Json());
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

}  // namespace

CompletionText::CompletionText(data::ChatFormat format, const fs::path& model_folder)
    : format_(std::move(format)), stop_tokens_(format_.stop_tokens()), stop_text_(format_.stop_text()) {
  for (const int32_t id : configured_stop_tokens(model_folder)) {
    if (std::ranges::find(stop_tokens_, id) == stop_tokens_.end()) stop_tokens_.push_back(id);
  }
}

CompletionText::Decoded CompletionText::decode(std::span<const int32_t> completion,
                                               std::span<const int32_t> context) const {
  const text::Tokenizer& tokenizer = format_.tokenizer();
  std::vector<int32_t> ids(context.begin(), context.end());
  ids.insert(ids.end(), completion.begin(), completion.end());
  Decoded decoded{tokenizer.decode(ids, /*skip_special=*/true)};
  decoded.text.erase(0, tokenizer.decode(context, /*skip_special=*/true).size());

  if (const size_t stop = decoded.text.find(stop_text_); !stop_text_.empty() && stop != std::string::npos) {
    decoded.text.resize(stop);
    return {decoded.text, stop, true};
  }
  std::string_view settled = decoded.text;
  while (settled.ends_with(kReplacement)) settled.remove_suffix(kReplacement.size());
  size_t started = stop_text_.size();
  while (!settled.ends_with(std::string_view(stop_text_).substr(0, started))) --started;
  decoded.settled = settled.size() - started;
  return decoded;
}

}  // namespace shardtune::generate

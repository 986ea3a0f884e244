#include "data/saved_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/json.h"

namespace shardtune::data {
namespace {

constexpr std::array kTokenizerFiles = {"tokenizer.json",    "tokenizer.model", "special_tokens_map.json",
                                        "added_tokens.json", "vocab.json",      "merges.txt"};

// A SentencePiece-style tokenizer starts a text with a space. Where parts are tokenised as one text, the template
// has to write that space for the ids to stay the same.
std::string_view gap_after(const std::string& before, const text::Tokenizer& tokenizer) {
  std::vector<text::TokenId> separately = tokenizer.encode(before);
  std::ranges::copy(tokenizer.encode("word"), std::back_inserter(separately));
  return tokenizer.encode(before + "word") != separately && tokenizer.encode(before + " word") == separately ? " " : "";
}

std::string literal(std::string_view text) { return Json(text).dump(); }

}  // namespace

std::string plain_template_source(const text::Tokenizer& tokenizer) {
  std::string start;
  for (const text::TokenId id : tokenizer.start_tokens()) start += tokenizer.token_text(id).value_or("");
  const std::string eos = tokenizer.token_text(tokenizer.eos_id().value_or(-1)).value_or("");
  return fmt::format(
      R"({{#- This model was trained without chat markers: a prompt is followed by its answer and EOS. -#}}
{{{{- {start} -}}}}
{{%- for message in messages -%}}
  {{%- if not loop.first -%}}
    {{{{- {after_eos} if messages[loop.index0 - 1].role == "assistant" else {after_text} -}}}}
  {{%- endif -%}}
  {{{{- message.content + ({eos} if message.role == "assistant" else "") -}}}}
{{%- endfor -%}}
)",
      fmt::arg("start", literal(start + std::string(gap_after(start, tokenizer)))), fmt::arg("eos", literal(eos)),
      fmt::arg("after_eos", literal(gap_after(eos, tokenizer))),
      fmt::arg("after_text", literal(gap_after("0", tokenizer))));
}

void copy_tokenizer_files(const fs::path& base, const fs::path& folder) {
  // Read and written, since fs::copy would carry over the cache's read-only permissions.
  for (const char* name : kTokenizerFiles) {
    if (fs::exists(base / name)) write_file_atomically(folder / name, read_file(base / name));
  }
  if (!fs::exists(base / "tokenizer_config.json")) return;
  Json config = read_json_object(base / "tokenizer_config.json");
  config.erase("chat_template");

  // This class of transformers replaces the rules in tokenizer.json with its own, which put spaces elsewhere than
  // training did. The generic class follows the file, but has no default special tokens.
  const Json name = config.value("tokenizer_class", Json());
  if ((name == "LlamaTokenizer" || name == "LlamaTokenizerFast") && fs::exists(base / "tokenizer.json")) {
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
    config.emplace("bos_token", "<s>");
    config.emplace("eos_token", "</s>");
    config.emplace("unk_token", "<unk>");
  }
  write_json_file(folder / "tokenizer_config.json", config);
}

}  // namespace shardtune::data

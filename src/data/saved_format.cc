#include "data/saved_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/json.h"

namespace shardtune::data {
namespace {

constexpr const char* kConfig = "tokenizer_config.json";
constexpr const char* kToolTemplate = "additional_chat_templates/tool_use.jinja";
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

std::string tool_template_source(const fs::path& base) {
  if (fs::exists(base / kToolTemplate)) return read_file(base / kToolTemplate);
  if (fs::exists(base / "chat_template.jinja") || !fs::exists(base / kConfig)) return "";
  const Json templates = read_json_object(base / kConfig).value("chat_template", Json());
  if (templates.is_object()) return templates.value("tool_use", "");
  for (const Json& entry : templates) {
    if (entry.is_object() && entry.value("name", "") == "tool_use") return entry.value("template", "");
  }
  return "";
}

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

void copy_tokenizer_files(const fs::path& base, const fs::path& folder, bool name_generic_class) {
  // Read and written, since fs::copy would carry over the cache's read-only permissions.
  for (const char* name : kTokenizerFiles) {
    if (fs::exists(base / name)) write_file_atomically(folder / name, read_file(base / name));
  }
  if (!fs::exists(base / kConfig)) return;
  Json config = read_json_object(base / kConfig);
  config.erase("chat_template");
  if (name_generic_class) {
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
    // In transformers 4 that class would also return token_type_ids, which decoders refuse.
    config.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  }
  write_json_file(folder / kConfig, config);
}

void copy_tool_template(const fs::path& base, const fs::path& folder) {
  const std::string source = tool_template_source(base);
  if (source.empty()) return;
  create_folder((folder / kToolTemplate).parent_path());
  write_file_atomically(folder / kToolTemplate, source);
}

}  // namespace shardtune::data

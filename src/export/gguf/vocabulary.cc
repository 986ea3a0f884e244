#include "export/gguf/vocabulary.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/log.h"
#include "base/quantity.h"
#include "data/encode/saved_format.h"
#include "text/tokenizer.h"
#include "text/tokenizer/files.h"

namespace shardtune::exporting::gguf {
namespace {

using text::TokenId;
using text::tokenizer::Document;
using text::tokenizer::Field;

enum TokenType : int32_t { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6 };

// llama.cpp has each way of splitting text built in under a name, and reads no rules from the file. Models that
// split alike share a name here: GLM-4 has Llama 3's, OLMo and LFM2 have DBRX's, and Nemotron has Tekken.
struct Splitter {
  std::string_view name;
  std::string_view steps;  // As `steps_of` spells them, with … for the rest of a long class of characters.
  bool takes_whole_words;  // A word that is a token is not merged up from its bytes.
};
constexpr std::array<Splitter, 10> kSplitters = {{
    {"gpt-2", "ByteLevel+regex;", false},
    {"smollm", "Digits+individual;ByteLevel+regex;", false},
    {"llama-bpe",
     R"(Split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+;ByteLevel;)",
     true},
    {"dbrx",
     R"(Split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+;ByteLevel;)",
     false},
    {"qwen35",
     R"(Split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+;ByteLevel;)",
     false},
    {"qwen2",
     R"(Split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+;ByteLevel;)",
     false},
    {"tekken",
     R"(Split [^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+;ByteLevel;)",
     true},
    {"gpt-4o",
     R"(Split [^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+;ByteLevel;)",
     false},
    {"deepseek-llm",
     R"(Split [\r\n];Split \s?[A-Za-zµÀ-ÖØ-öø-ƺ…]+;Split \s?[!-/:-~！-／：-～‘-‟　-。]+;Split \s+$;Split [一-龥ࠀ-一가-퟿]+;Digits+individual;ByteLevel;)",
     false},
    {"deepseek-v3",
     R"(Split \p{N}{1,3};Split [一-龥぀-ゟ゠-ヿ]+;Split [!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+;ByteLevel;)",
     false},
}};

bool are_alike(std::string_view known, std::string_view steps) {
  constexpr std::string_view kRest = "…";
  for (size_t gap = known.find(kRest); gap != known.npos; gap = known.find(kRest)) {
    if (!steps.starts_with(known.substr(0, gap))) return false;
    known.remove_prefix(gap + kRest.size());
    steps.remove_prefix(std::min(steps.find(']', gap), steps.size()));
  }
  return steps == known;
}

// A normalizer or pre-tokenizer as text, with every setting that changes the tokens.
std::string steps_of(const Field& stage) {
  if (stage.is_null()) return "";
  std::string type = stage["type"].string();
  if (type == "Sequence") {
    std::string steps;
    for (const Field& step : stage[stage.has("normalizers") ? "normalizers" : "pretokenizers"].items()) {
      steps += steps_of(step);
    }
    return steps;
  }
  if (type == "Split") {
    const std::string expression =
        absl::StrReplaceAll(stage["pattern"]["Regex"].string_or(""), {{"\r", "\\r"}, {"\n", "\\n"}});
    // An expression that ends so matches every character, so keeping only its matches isolates them too.
    const bool keeps_matches = stage["invert"].boolean_or(false) && expression.ends_with(R"(|\s+)");
    const bool isolates = stage["behavior"].string() == (keeps_matches ? "Removed" : "Isolated");
    type += expression.empty() ? " at " + stage["pattern"]["String"].string_or("")
                               : (isolates ? " " : "+other ") + expression;
  } else if (type == "ByteLevel") {
    type += stage["use_regex"].boolean_or(true) ? "+regex" : "";
    type += stage["add_prefix_space"].boolean_or(true) ? "+space" : "";
  } else if (type == "Digits") {
    type += stage["individual_digits"].boolean_or(false) ? "+individual" : "";
  } else if (type == "Metaspace") {
    type += " " + stage["prepend_scheme"].string_or(stage["add_prefix_space"].boolean_or(true) ? "always" : "never");
  } else if (type == "Prepend") {
    type += " " + stage["prepend"].string();
  } else if (type == "Replace") {
    type += " " + stage["pattern"]["String"].string_or("") + stage["content"].string();
  }
  return type + ";";
}

[[noreturn]] void refuse(const Field& stage) {
  throw InputError(
      "{}: shardtune knows no tokenizer of llama.cpp's with these rules; export a Hugging Face folder, and "
      "convert that with llama.cpp's own script",
      stage.place());
}

void describe_byte_level(const Document& document, Metadata& metadata) {
  const Field& root = document.root;
  const std::string splits = steps_of(root["pre_tokenizer"]);
  const bool takes_whole_words = root["model"]["ignore_merges"].boolean_or(false);
  const Splitter* splitter = nullptr;
  for (const Splitter& known : kSplitters) {
    if (are_alike(known.steps, splits) && (splitter == nullptr || known.takes_whole_words == takes_whole_words))
      splitter = &known;
  }
  if (splitter == nullptr) refuse(root["pre_tokenizer"]);
  // Qwen's composes accents, which most text has done already, and which llama.cpp leaves out for it too.
  if (const std::string steps = steps_of(root["normalizer"]); !steps.empty() && steps != "NFC;")
    refuse(root["normalizer"]);
  if (splitter->takes_whole_words != takes_whole_words) {
    log::warn("llama.cpp's {} tokenizer differs in `ignore_merges`, so it may split a few words otherwise",
              splitter->name);
  }
  metadata.set_text("tokenizer.ggml.model", "gpt2");
  metadata.set_text("tokenizer.ggml.pre", std::string(splitter->name));
}

// llama.cpp joins the pair that makes the token of the highest score, so the scores are the merges' order.
void describe_sentencepiece(const Document& document, const Prompting& prompting, int64_t rows, Metadata& metadata) {
  constexpr float kNeverMerged = -1e9F;
  std::string steps = steps_of(document.root["normalizer"]) + steps_of(document.root["pre_tokenizer"]);
  if (steps == "Replace  ▁;Split at  ;") steps = "Replace  ▁;";  // Gemma's splits at spaces when none is left.
  const bool adds_space =
      steps == "Prepend ▁;Replace  ▁;" || steps == "Metaspace always;" || steps == "Metaspace first;";
  if (!adds_space && steps != "Replace  ▁;" && steps != "Metaspace never;") refuse(document.root["pre_tokenizer"]);
  // llama.cpp puts that space after each special token too, or nowhere. In a chat that opens with one, the second is
  // right.
  const bool only_at_start = steps == "Metaspace first;";
  const bool opens_with_marker = only_at_start && prompting.opens_with_marker();
  if (only_at_start && !opens_with_marker)
    log::warn("llama.cpp puts a space after each special token, and this tokenizer does not");
  std::vector<float> scores(rows, kNeverMerged);
  for (size_t i = 0; i + 1 < document.merges.size(); i += 2) {
    const std::optional<TokenId> id =
        prompting.tokenizer().find_token(fmt::format("{}{}", document.merges[i], document.merges[i + 1]));
    if (id) scores[*id] = std::max(scores[*id], -static_cast<float>(i));
  }
  metadata.set_text("tokenizer.ggml.model", "llama");
  metadata.set_text("tokenizer.ggml.pre", "default");
  metadata.set_list("tokenizer.ggml.scores", scores);
  metadata.set_flag("tokenizer.ggml.add_space_prefix", adds_space && !opens_with_marker);
}

// llama.cpp reads them only for byte-level tokens, but Ollama's Gemma 4 needs them too.
void describe_merges(const Document& document, Metadata& metadata) {
  std::vector<std::string> merges;
  for (size_t i = 0; i + 1 < document.merges.size(); i += 2) {
    merges.push_back(fmt::format("{} {}", document.merges[i], document.merges[i + 1]));
  }
  metadata.set_list("tokenizer.ggml.merges", merges);
}

void describe_tokens(const text::Tokenizer& tokenizer, int64_t rows, const Field& bpe, Metadata& metadata) {
  const bool has_byte_tokens = bpe["byte_fallback"].boolean_or(false);
  const std::string unknown = bpe["unk_token"].string_or("");
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (TokenId id = 0; id < rows; ++id) {
    const std::optional<std::string> token = tokenizer.token_text(id);
    const std::string& text = tokens.emplace_back(token.value_or(fmt::format("[PAD{}]", id)));
    const bool is_byte = has_byte_tokens && text.size() == 6 && text.starts_with("<0x") && text.ends_with('>');
    // llama.cpp prints an added token as it is spelt, and Gemma has added its runs of spaces.
    const bool is_spaces = has_byte_tokens && text.starts_with("▁") && absl::StrReplaceAll(text, {{"▁", ""}}).empty();
    types.push_back(!token                                 ? kUnused
                    : text == unknown                      ? kUnknown
                    : is_byte                              ? kByte
                    : tokenizer.is_special(id)             ? kControl
                    : tokenizer.is_added(id) && !is_spaces ? kUserDefined
                                                           : kNormal);
  }
  metadata.set_list("tokenizer.ggml.tokens", tokens);
  metadata.set_list("tokenizer.ggml.token_type", types);
}

void describe_special_tokens(const Prompting& prompting, Metadata& metadata) {
  const text::Tokenizer& tokenizer = prompting.tokenizer();
  const auto set_id = [&](std::string_view role, int64_t id) {
    metadata.set_count(fmt::format("tokenizer.ggml.{}_token_id", role), id);
  };
  for (const auto& [ours, theirs] :
       {std::pair{"bos_token", "bos"}, {"unk_token", "unknown"}, {"pad_token", "padding"}}) {
    const auto found = tokenizer.special_tokens().find(ours);
    if (found == tokenizer.special_tokens().end()) continue;
    if (const std::optional<TokenId> id = tokenizer.find_token(found->second)) set_id(theirs, *id);
  }
  const std::vector<TokenId>& start = tokenizer.start_tokens();
  if (start.size() > 1) log::warn("llama.cpp starts a text with one token, and this tokenizer with {}", start.size());
  if (!start.empty()) set_id("bos", start.front());
  metadata.set_flag("tokenizer.ggml.add_bos_token", !start.empty());
  metadata.set_flag("tokenizer.ggml.add_eos_token", false);

  const std::vector<TokenId>& stops = prompting.stop_tokens();
  // llama.cpp stops at the ends of a text, a turn and a message.
  constexpr std::array kStops = {"eos", "eot", "eom"};
  for (size_t i = 0; i < std::min(stops.size(), kStops.size()); ++i) set_id(kStops[i], stops[i]);
  if (stops.size() > kStops.size()) log::warn("GGUF holds {} stop tokens, so later ones are left out", kStops.size());
}

// llama.cpp goes by the model's name here. With Phi-3 in it, added tokens strip the spaces after them, as that model's
// do, and a vocabulary that lacks its tokens does not load.
void describe_name(std::string name, const Document& document, const text::Tokenizer& tokenizer, Metadata& metadata) {
  const Field added = document.root["added_tokens"];
  const auto strips = [](const Field& token) { return token["rstrip"].boolean_or(false); };
  const auto is_token = [&](const char* text) { return tokenizer.find_token(text).has_value(); };
  const bool is_like_phi3 = !added.is_null() && std::ranges::any_of(added.items(), strips) &&
                            std::ranges::all_of(std::array{"<unk>", "<s>", "</s>", "<|endoftext|>"}, is_token);
  const bool says_phi3 = absl::StrContainsIgnoreCase(name, "phi-3") || absl::StrContainsIgnoreCase(name, "phi3");
  if (is_like_phi3 && !says_phi3) name += " (Phi-3)";
  if (!is_like_phi3 && says_phi3) name = absl::StrReplaceAll(name, {{"-3", " 3"}, {"i3", "i 3"}, {"I3", "I 3"}});
  metadata.set_text("general.name", name);
}

// llama.cpp takes the template named tool_use for chats with tools.
void describe_templates(const SmallFiles& files, Metadata& metadata) {
  if (const std::optional<std::string> source = chat_template_in(files))
    metadata.set_text("tokenizer.chat_template", *source);
  data::NamedTemplates templates;
  for (const auto& [file, source] : files) {
    if (const fs::path path = file; path.parent_path() == data::kNamedTemplates) templates[path.stem()] = source;
  }
  if (templates.empty() && !files.contains("chat_template.jinja") && files.contains("tokenizer_config.json"))
    templates = data::named_templates_in(files.at("tokenizer_config.json"));
  std::vector<std::string> names;
  for (const auto& [name, source] : templates) {
    std::string& key = names.emplace_back(name);
    std::ranges::replace_if(key, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    metadata.set_text("tokenizer.chat_template." + key, source);
  }
  if (!names.empty()) metadata.set_list("tokenizer.chat_templates", names);
}

}  // namespace

void describe_vocabulary(const ModelPlan& model, const Prompting& prompting, int64_t rows, Metadata& metadata) {
  const text::Tokenizer& tokenizer = prompting.tokenizer();
  if (tokenizer.size() > rows || rows > text::tokenizer::kMaxTokenId) {
    throw InputError("the tokenizer in {} has {}, but the embedding has {}; use the one that belongs to the model",
                     model.tokenizer_folder.string(), counted(tokenizer.size(), "token"), counted(rows, "row"));
  }
  const Document document = text::tokenizer::read_tokenizer(model.tokenizer_folder);
  const Field bpe = document.root["model"];
  if (const std::string type = bpe["type"].string_or("BPE"); type != "BPE") {
    throw InputError("{} is {}, but GGUF is written only for BPE; export a Hugging Face folder", bpe["type"].place(),
                     type);
  }
  if (bpe["byte_fallback"].boolean_or(false)) {
    describe_sentencepiece(document, prompting, rows, metadata);
  } else {
    describe_byte_level(document, metadata);
  }
  describe_merges(document, metadata);
  describe_tokens(tokenizer, rows, bpe, metadata);
  describe_special_tokens(prompting, metadata);
  describe_name(model.name, document, tokenizer, metadata);
  describe_templates(model.files, metadata);
}

}  // namespace shardtune::exporting::gguf

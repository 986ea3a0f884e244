#include "text/tokenizer/files.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/error.h"
#include "base/json.h"
#include "base/untrusted_json.h"
#include "text/tokenizer/prefix_space.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {
namespace {

// With sorted keys, which are quick to look up among hundreds of thousands.
using Table = nlohmann::json;

constexpr const char* kWhole = "tokenizer.json";
constexpr const char* kConfig = "tokenizer_config.json";
constexpr int64_t kLargestFile = int64_t{128} << 20;

// A class of transformers that gives vocab.json and merges.txt their rules.
struct OldClass {
  std::string_view name;
  std::string_view words;       // What it splits on after NFC. Empty for ByteLevel's own rule and no NFC.
  std::string_view third_role;  // Which "<|endoftext|>" has beside those of EOS and the unknown token.
};

constexpr OldClass kGpt2{"GPT2Tokenizer", "", "bos_token"};
constexpr OldClass kQwen2{
    "Qwen2Tokenizer",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    "pad_token"};
// It keeps combining marks in their word.
constexpr OldClass kQwen35{"Qwen3_5Tokenizer",
                           R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
                           R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                           "pad_token"};

struct TypeWithClass {
  std::string_view type;
  const OldClass* tokenizer;
  bool overrules_files = false;  // Released models of this type name a wrong class.
};

constexpr auto kTypes = std::to_array<TypeWithClass>({{"gpt2", &kGpt2},
                                                      {"phi", &kGpt2},
                                                      {"qwen2", &kQwen2, true},
                                                      {"qwen2_5_vl", &kQwen2},
                                                      {"qwen3", &kQwen2},
                                                      {"qwen3_moe", &kQwen2},
                                                      {"qwen3_next", &kQwen2},
                                                      {"qwen3_vl", &kQwen2},
                                                      {"qwen3_vl_moe", &kQwen2},
                                                      {"qwen3_5", &kQwen35, true},
                                                      {"qwen3_5_text", &kQwen35},
                                                      {"qwen3_5_moe", &kQwen35, true},
                                                      {"qwen3_5_moe_text", &kQwen35, true}});

bool has(const fs::path& folder, const char* file) {
  std::error_code unreadable;
  return fs::exists(folder / file, unreadable);
}

[[noreturn]] void refuse(const fs::path& folder, std::string_view what) {
  throw InputError(
      "{} is missing, and a tokenizer given as {} is not supported; load it with transformers' AutoTokenizer and "
      "call save_pretrained to write the file",
      (folder / kWhole).string(), what);
}

std::string model_type_in(const fs::path& folder) {
  const Json type = has(folder, "config.json") ? read_settings(folder / "config.json").value("model_type", Json()) : "";
  return type.is_string() ? type.get<std::string>() : "";
}

std::string class_named_in(const fs::path& folder) {
  return read_optional_object(folder / kConfig)["tokenizer_class"].string_or("");
}

// As AutoTokenizer chooses: by the class that the files name, or else by the model's type.
const OldClass& old_class_of(const fs::path& folder) {
  const std::string type = model_type_in(folder);
  const auto* const known = std::ranges::find(kTypes, type, &TypeWithClass::type);
  const std::string name = class_named_in(folder);
  if (known != kTypes.end() && (name.empty() || known->overrules_files)) return *known->tokenizer;
  for (const OldClass* candidate : {&kGpt2, &kQwen2, &kQwen35}) {
    if (name == candidate->name || name == std::string(candidate->name) + "Fast") return *candidate;
  }
  refuse(folder, fmt::format("vocab.json for {:?}, not with the tokenizer_class {}, {} or {},",
                             name.empty() ? type : name, kQwen2.name, kQwen35.name, kGpt2.name));
}

// Its files name neither a class nor a special token, and transformers goes by the model's type.
bool is_gpt2_itself(const fs::path& folder) {
  return model_type_in(folder) == "gpt2" && class_named_in(folder).empty();
}

Table read_merges(const fs::path& file) {
  if (!has(file.parent_path(), "merges.txt")) {
    throw InputError("{} is missing, and vocab.json needs it; copy it from the model", file.string());
  }
  const std::string text = read_bounded_file(file, kLargestFile);
  Table merges = Table::array();
  for (int64_t number = 0; const auto part : std::views::split(text, '\n')) {
    std::string_view line(part.begin(), part.end());
    ++number;
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.empty() || line.starts_with("#version")) continue;
    if (std::ranges::count(line, ' ') != 1 || valid_utf8_length(line) < line.size()) {
      throw InputError("{}, line {}: expected two tokens in UTF-8, as in \"a b\"; repair the file or fetch it again",
                       file.string(), number);
    }
    merges.emplace_back(line);
  }
  return merges;
}

// added_tokens.json has them by their text. The config's own list replaces it.
Table read_old_added_tokens(const fs::path& folder, const Field& config) {
  Table tokens = Table::array();
  if (config.has("added_tokens_decoder")) return tokens;
  std::map<TokenId, std::string> by_id;
  for (const auto& [text, id] : read_optional_object(folder / "added_tokens.json").members())
    by_id[id.integer()] = text;
  for (const auto& [id, text] : by_id) tokens.push_back({{"id", id}, {"content", text}});
  return tokens;
}

Table byte_level(bool prefix_space, bool regex) {
  return {{"type", "ByteLevel"}, {"add_prefix_space", prefix_space}, {"trim_offsets", false}, {"use_regex", regex}};
}

Table assemble(const fs::path& folder) {
  if (!has(folder, "vocab.json")) {
    for (const char* other : {"tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"}) {
      if (has(folder, other)) refuse(folder, other);
    }
    throw InputError("{} is missing; copy the model's tokenizer files into that folder", (folder / kWhole).string());
  }
  const std::string words(old_class_of(folder).words);
  const Field config = read_optional_object(folder / kConfig);
  if (config["add_bos_token"].boolean_or(false)) refuse(folder, "vocab.json with `add_bos_token`");
  const bool prefix_space = config["add_prefix_space"].boolean_or(false);
  Table whole = {{"version", "1.0"},
                 {"added_tokens", read_old_added_tokens(folder, config)},
                 {"pre_tokenizer", byte_level(prefix_space, /*regex=*/words.empty())},
                 {"decoder", byte_level(/*prefix_space=*/true, /*regex=*/true)}};
  if (!words.empty()) {
    const Table split = {
        {"type", "Split"}, {"pattern", {{"Regex", words}}}, {"behavior", "Isolated"}, {"invert", false}};
    whole["normalizer"] = {{"type", "NFC"}};
    whole["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", Table::array({split, whole["pre_tokenizer"]})}};
  }
  whole["model"]["type"] = "BPE";
  whole["model"]["vocab"] = read_large_table(folder / "vocab.json");
  whole["model"]["merges"] = read_merges(folder / "merges.txt");
  return whole;
}

Table describe(const AddedToken& token) {
  return {{"content", token.content}, {"single_word", token.single_word}, {"lstrip", token.lstrip},
          {"rstrip", token.rstrip},   {"normalized", token.normalized},   {"special", token.special}};
}

}  // namespace

Document read_tokenizer(const fs::path& folder) {
  if (has(folder, kWhole)) return read_document(folder / kWhole);
  return parse_document(assemble(folder).dump(), (folder / "vocab.json").string() + " with merges.txt");
}

std::map<std::string, std::string> default_roles(const fs::path& folder) {
  if (has(folder, kWhole) && !is_gpt2_itself(folder)) return {};
  const std::string end = "<|endoftext|>";
  return {{"eos_token", end}, {"unk_token", end}, {std::string(old_class_of(folder).third_role), end}};
}

void write_tokenizer(const fs::path& origin, const SpecialTokens& special, std::optional<bool> prefix_space,
                     const fs::path& folder) {
  Table whole = has(origin, kWhole) ? Table::parse(read_file(origin / kWhole)) : assemble(origin);
  Table config = has(folder, kConfig) ? read_large_table(folder / kConfig) : Table::object();
  if (prefix_space) {
    set_prefix_space(whole, *prefix_space, origin);
    config["add_prefix_space"] = *prefix_space;
  }
  whole["added_tokens"] = Table::array();
  for (const auto& [id, token] : special.added.by_id()) {
    whole["added_tokens"].emplace_back(describe(token))["id"] = id;
    config["added_tokens_decoder"][std::to_string(id)] = describe(token);
  }
  for (const auto& [role, text] : default_roles(origin)) {
    if (special.by_role.contains(role)) config[role] = special.by_role.at(role);
  }
  config["tokenizer_class"] = special.by_role.contains("eos_token") ? Table("PreTrainedTokenizerFast")
                                                                    : config.value("tokenizer_class", Table());
  write_file_atomically(folder / kWhole, whole.dump());
  write_file_atomically(folder / kConfig, config.dump(2) + "\n");
}

}  // namespace shardtune::text::tokenizer

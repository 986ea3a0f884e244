#include "text/tokenizer/bpe.h"

#include <atomic>
#include <unordered_map>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {
namespace {

constexpr std::string_view kSpaceMarker = "▁";

// A full cache takes about 5 MiB on prose. Longer words rarely come twice.
constexpr size_t kCachedWords = 1 << 15;
constexpr size_t kLongestCachedWord = 64;

struct WordHash : std::hash<std::string_view> {
  using is_transparent = void;
};
using WordCache = std::unordered_map<std::string, std::vector<Token>, WordHash, std::equal_to<>>;

WordCache& this_threads_cache(uint64_t model_serial) {
  thread_local WordCache cache;
  thread_local uint64_t owner = 0;
  if (owner != model_serial || cache.size() == kCachedWords) cache.clear();
  owner = model_serial;
  return cache;
}

uint64_t next_serial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

Bpe::Options::Options(const Field& model) {
  model["merges"].items();  // Fails unless it is a list.
  if (const Field dropout = model["dropout"]; !dropout.is_null() && dropout.number() != 0) {
    throw InputError("{}: BPE dropout is not supported; set it to null", dropout.place());
  }
  prefix = model["continuing_subword_prefix"].string_or("");
  suffix = model["end_of_word_suffix"].string_or("");
  if (!model["unk_token"].is_null()) unknown = model["unk_token"].string();
  unknown_place = model["unk_token"].place();
  fuse_unknown = model["fuse_unk"].boolean_or(false);
  byte_fallback = model["byte_fallback"].boolean_or(false);
  ignore_merges = model["ignore_merges"].boolean_or(false);
}

Bpe::Bpe(Document& document)
    : options_(document.root["model"]),
      vocabulary_(std::move(document.tokens), std::move(document.ids), document.root["model"]["vocab"]),
      merges_(document.merges, options_.prefix, vocabulary_, document.root["model"]["merges"]),
      bytes_(vocabulary_, options_.byte_fallback),
      can_cut_(options_.prefix.empty() && options_.suffix.empty() && vocabulary_.find(kSpaceMarker)),
      serial_(next_serial()) {
  for (size_t i = 0; can_cut_ && i < document.merges.size(); i += 2) {
    const std::string_view left = document.merges[i];
    if (!left.empty() && document.merges[i + 1].starts_with(kSpaceMarker)) {
      merged_with_marker_.insert(character_before(left, left.size()).code);
    }
  }
}

void Bpe::encode(std::string_view word, std::vector<Token>& tokens) const {
  expect(word.size() <= INT32_MAX, "a word whose positions fit 31 bits");
  tokens.clear();
  if (const auto id = options_.ignore_merges ? vocabulary_.find(word) : std::nullopt) {
    tokens.push_back({*id, 0, static_cast<uint32_t>(word.size())});
    return;
  }
  for (size_t begin = 0; begin < word.size();) {
    const size_t end = next_cut(word, begin);
    encode_part(word.substr(begin, end - begin), begin, tokens);
    begin = end;
  }
}

// In a SentencePiece-style file a whole text is one word, which the cache would never see again. But no token crosses
// between a known character and a "▁" that no merge joins it to, so the parts between such places can be encoded alone.
size_t Bpe::next_cut(std::string_view word, size_t from) const {
  while (can_cut_ && (from = word.find(kSpaceMarker, from + 1)) != std::string_view::npos) {
    const Character before = character_before(word, from);
    if (merged_with_marker_.contains(before.code)) continue;
    if (vocabulary_.find(word.substr(before.begin, from - before.begin))) return from;
  }
  return word.size();
}

void Bpe::encode_part(std::string_view part, uint32_t offset, std::vector<Token>& tokens) const {
  const auto append = [&](const std::vector<Token>& found) {
    for (const Token& token : found) tokens.push_back({token.id, offset + token.begin, offset + token.end});
  };
  WordCache& cache = this_threads_cache(serial_);
  if (const auto cached = cache.find(part); cached != cache.end()) return append(cached->second);
  std::vector<Token> merged = character_tokens(part);
  merges_.apply(merged);
  append(merged);
  if (part.size() <= kLongestCachedWord) cache.emplace(part, merged);
}

// A character that has no token, no byte tokens and no unknown token to stand for it is dropped.
std::vector<Token> Bpe::character_tokens(std::string_view word) const {
  std::vector<Token> tokens;
  tokens.reserve(word.size());
  std::optional<Token> unknown;
  const auto finish_unknown = [&] {
    if (unknown) tokens.push_back(*unknown);
    unknown.reset();
  };
  std::string spelling;
  for_each_character(word, [&](const Character& character) {
    const auto begin = static_cast<uint32_t>(character.begin);
    const auto end = static_cast<uint32_t>(character.end);
    spelling.clear();
    if (begin > 0) spelling += options_.prefix;
    spelling += word.substr(begin, end - begin);
    if (end == word.size()) spelling += options_.suffix;

    if (const auto id = vocabulary_.find(spelling)) {
      finish_unknown();
      tokens.push_back({*id, begin, end});
    } else if (bytes_.can_spell(spelling)) {
      // Python lets these overtake an unfinished unknown token. The spans stay in order by covering both.
      if (unknown) unknown->end = end;
      for (const unsigned char byte : spelling) tokens.push_back({bytes_[byte], unknown ? unknown->begin : begin, end});
    } else if (unknown && options_.fuse_unknown) {
      unknown->end = end;
    } else if (options_.unknown) {
      finish_unknown();
      unknown = Token{unknown_id(spelling), begin, end};
    }
  });
  finish_unknown();
  return tokens;
}

// Checked only when it is needed, since byte-level files often name an unknown token that they lack.
TokenId Bpe::unknown_id(std::string_view character) const {
  const std::string token = options_.unknown.value_or("");
  if (const auto id = vocabulary_.find(token)) return *id;
  throw InputError("{}: {:?} should stand for {:?}, but model.vocab has neither; repair the file or fetch it again",
                   options_.unknown_place, token, character);
}

}  // namespace shardtune::text::tokenizer

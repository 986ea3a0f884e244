#include "text/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "base/quantity.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/files.h"
#include "text/tokenizer/model.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/prefix_space.h"
#include "text/tokenizer/special_tokens.h"

namespace shardtune::text {
namespace {

using namespace tokenizer;

// Oniguruma and the merges count bytes in 31 bits, and a text may grow on its way to them.
constexpr size_t kMaxTextBytes = size_t{512} << 20;

void check_text(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw InputError("a text of {} is too long to tokenize; cut it into parts of at most {}", format_bytes(text.size()),
                     format_bytes(kMaxTextBytes));
  }
  if (const size_t valid = valid_utf8_length(text); valid < text.size()) {
    throw InputError("the text is not valid UTF-8 at byte {}; convert it to UTF-8", valid + 1);
  }
}

}  // namespace

struct Tokenizer::Pipeline {
  Pipeline(const fs::path& folder, Document document, std::span<const std::string> added_tokens)
      : origin(folder),
        model(read_model(document)),
        normalize(read_normalizer(document.root["normalizer"])),
        pre_tokenizer(read_pre_tokenizer(document.root["pre_tokenizer"])),
        decode(read_decoder(document.root["decoder"])),
        special(read_special_tokens(folder, document.root, model->vocabulary())) {
    for (const std::string& token : added_tokens) {
      if (token.empty() || valid_utf8_length(token) < token.size()) {
        throw InputError("data.added_tokens: {:?} is empty or not UTF-8; correct it", token);
      }
      if (special.added.find(token)) continue;
      special.added.add({token}, model->vocabulary());
      has_new_tokens = true;
    }
    for (const auto& [id, token] : special.added.by_id()) {
      TrackedText spelling(token.content, {0, token.content.size()}, /*tracked=*/false);
      if (token.normalized) normalize(spelling);
      (token.normalized ? normalized_tokens : raw_tokens).add(spelling.view(), id, token);
      added_spellings.emplace(id, spelling.view());
    }
  }

  // Calls `emit(id, span)` for each token. The spans mean nothing unless `with_spans`.
  template <typename Emit>
  void encode(std::string_view text, bool with_spans, const Emit& emit) const {
    check_text(text);
    for (const Segment& outer : raw_tokens.split(text)) {
      if (outer.id) {
        emit(*outer.id, outer.span);
        continue;
      }
      TrackedText normalized(text, outer.span, with_spans || pre_tokenizer.reads_origins);
      normalize(normalized);
      for (const Segment& inner : normalized_tokens.split(normalized.view())) {
        if (inner.id) {
          emit(*inner.id, normalized.origin(inner.span));
        } else {
          encode_words(normalized.part(inner.span), emit);
        }
      }
    }
  }

  template <typename Emit>
  void encode_words(TrackedText text, const Emit& emit) const {
    const TextSpan whole{0, text.size()};
    Words words{std::move(text), {whole}};
    pre_tokenizer.split(words);
    std::vector<Token> tokens;
    for (const TextSpan word : words.spans) {
      model->encode(slice(words.text.view(), word), tokens);
      for (const Token& token : tokens) {
        emit(token.id, words.text.origin({word.begin + token.begin, word.begin + token.end}));
      }
    }
  }

  fs::path origin;
  bool has_new_tokens = false;
  std::optional<bool> prefix_space;
  std::unique_ptr<const Model> model;
  Normalizer normalize;
  PreTokenizer pre_tokenizer;
  Decoder decode;
  SpecialTokens special;
  TokenFinder raw_tokens;
  TokenFinder normalized_tokens;
  std::unordered_map<TokenId, std::string> added_spellings;  // What is searched for is also what is decoded.
};

Tokenizer::Tokenizer(std::shared_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Tokenizer Tokenizer::load(const fs::path& folder, std::span<const std::string> added_tokens,
                          std::optional<bool> prefix_space) {
  Document document = read_tokenizer(folder);
  if (prefix_space) {
    document.root = document.root.edited([&](nlohmann::json& whole) {
      if (!set_prefix_space(whole, prefix_space == true, folder)) prefix_space.reset();
    });
  }
  auto pipeline = std::make_shared<Pipeline>(folder, std::move(document), added_tokens);
  pipeline->prefix_space = prefix_space;
  return Tokenizer(std::move(pipeline));
}

std::optional<bool> Tokenizer::prefix_space() const { return pipeline_->prefix_space; }

void Tokenizer::complete_copy(const fs::path& folder) const {
  const bool has_implied_parts = !fs::exists(folder / "tokenizer.json") || !default_roles(pipeline_->origin).empty();
  if (pipeline_->has_new_tokens || prefix_space().has_value() || has_implied_parts) {
    write_tokenizer(pipeline_->origin, pipeline_->special, prefix_space(), folder);
  }
}

std::vector<TokenId> Tokenizer::encode(std::string_view text) const {
  std::vector<TokenId> ids;
  pipeline_->encode(text, /*with_spans=*/false, [&](TokenId id, TextSpan /*span*/) { ids.push_back(id); });
  return ids;
}

Encoding Tokenizer::encode_with_spans(std::string_view text) const {
  Encoding encoding;
  pipeline_->encode(text, /*with_spans=*/true, [&](TokenId id, TextSpan span) {
    encoding.ids.push_back(id);
    encoding.spans.push_back(span);
  });
  return encoding;
}

std::string Tokenizer::decode(std::span<const TokenId> ids, bool skip_special) const {
  std::vector<std::string> pieces;
  for (const TokenId id : ids) {
    if (const auto added = pipeline_->added_spellings.find(id); added != pipeline_->added_spellings.end()) {
      if (!skip_special || !is_special(id)) pieces.push_back(added->second);
    } else if (const auto token = pipeline_->model->vocabulary().token(id)) {
      pieces.emplace_back(*token);
    }
  }
  pipeline_->decode(pieces);
  std::string text;
  for (const std::string& piece : pieces) text += piece;
  return text;
}

const std::vector<TokenId>& Tokenizer::start_tokens() const { return pipeline_->special.start; }

const std::map<std::string, std::string>& Tokenizer::special_tokens() const { return pipeline_->special.by_role; }

std::optional<TokenId> Tokenizer::eos_id() const {
  const auto eos = special_tokens().find("eos_token");
  return eos == special_tokens().end() ? std::nullopt : find_token(eos->second);
}

std::optional<TokenId> Tokenizer::find_token(std::string_view token) const {
  const std::optional<TokenId> added = pipeline_->special.added.find(token);
  return added ? added : pipeline_->model->vocabulary().find(token);
}

std::optional<std::string> Tokenizer::token_text(TokenId id) const {
  if (const AddedToken* added = pipeline_->special.added.get(id)) return added->content;
  return std::optional<std::string>(pipeline_->model->vocabulary().token(id));
}

bool Tokenizer::is_added(TokenId id) const { return pipeline_->special.added.get(id) != nullptr; }

bool Tokenizer::is_special(TokenId id) const {
  const AddedToken* added = pipeline_->special.added.get(id);
  return added != nullptr && added->special;
}

TokenId Tokenizer::size() const {
  return std::max(pipeline_->model->vocabulary().id_limit(), pipeline_->special.added.id_limit());
}

}  // namespace shardtune::text

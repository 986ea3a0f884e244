#include "text/tokenizer/model.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/unigram.h"

namespace shardtune::text::tokenizer {

std::unique_ptr<const Model> read_model(Document& document) {
  const Field model = document.root["model"];
  // The oldest files do not say their type, but only BPE has merges.
  if (!model.has("type") && !model.has("merges")) {
    throw InputError("{}: a model without merges or scores is not supported; use a tokenizer with BPE or Unigram",
                     model.place());
  }
  const std::string type = model["type"].string_or("BPE");
  const bool has_scores = !document.scores.empty();
  if (type == "BPE") {
    if (has_scores) model["vocab"].fail("expected an object of tokens and their ids, but found a list");
    return std::make_unique<Bpe>(document);
  }
  if (type != "Unigram") model["type"].fail_unsupported("BPE or Unigram");
  if (!has_scores || document.scores.size() != document.ids.size())
    model["vocab"].fail("expected a list of tokens with their scores");
  return std::make_unique<Unigram>(document);
}

ByteTokens::ByteTokens(const Vocabulary& vocabulary, bool byte_fallback) {
  for (size_t byte = 0; byte < ids_.size(); ++byte) {
    ids_[byte] = byte_fallback ? vocabulary.find(fmt::format("<0x{:02X}>", byte)).value_or(-1) : -1;
  }
}

bool ByteTokens::can_spell(std::string_view bytes) const {
  return std::ranges::all_of(bytes, [&](unsigned char byte) { return ids_[byte] >= 0; });
}

}  // namespace shardtune::text::tokenizer

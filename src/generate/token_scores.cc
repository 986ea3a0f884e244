#include "generate/token_scores.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "text/tokenizer/spelling.h"

namespace shardtune::generate {

TokenScores TokenScores::of(int32_t token, std::span<const float> logits, int64_t likeliest) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);
  const double normaliser = largest + std::log(sum);

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto end = ids.begin() + std::min(likeliest, std::ssize(ids));
  std::ranges::partial_sort(ids, end, {}, [&](int32_t id) { return std::pair(-logits[id], id); });
  TokenScores scores{{token, logits[token] - normaliser}};
  for (const int32_t id : std::span(ids.begin(), end)) scores.likeliest.push_back({id, logits[id] - normaliser});
  return scores;
}

std::string bytes_of_token(int32_t id, const text::Tokenizer& tokenizer) {
  const std::string alone = tokenizer.decode({&id, 1}, /*skip_special=*/false);
  if (alone.find("\xEF\xBF\xBD") == std::string::npos) {
    // A text's first token may lose its space, so this takes the second of two.
    const std::string twice = tokenizer.decode(std::array{id, id}, /*skip_special=*/false);
    return twice.starts_with(alone) ? twice.substr(alone.size()) : alone;
  }
  // Decoding has replaced bytes that are no whole character.
  const std::string spelling = tokenizer.token_text(id).value_or("");
  if (const std::optional<char> byte = text::tokenizer::fallback_byte(spelling)) return {*byte};
  return text::tokenizer::byte_level_bytes(spelling).value_or(alone);
}

}  // namespace shardtune::generate

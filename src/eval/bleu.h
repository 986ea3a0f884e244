#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace shardtune::eval {

// BLEU as sacreBLEU computes it by default: one reference, mixed case, the 13a tokenizer and exponential smoothing.
class Bleu {
 public:
  // Both are UTF-8.
  void add(std::string_view answer, std::string_view reference);

  // From 0 to 100, as by `corpus_bleu`.
  double corpus_score() const { return score(kOrders); }

  // As by `sentence_bleu`, which leaves out the n-grams that are longer than the answer.
  static double of_sentence(std::string_view answer, std::string_view reference);

 private:
  static constexpr int64_t kOrders = 4;

  double score(int64_t orders) const;

  std::array<int64_t, kOrders> matched_{};
  std::array<int64_t, kOrders> written_{};
  int64_t reference_words_ = 0;
};

}  // namespace shardtune::eval

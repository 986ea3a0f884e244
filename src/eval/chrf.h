#pragma once

#include <string_view>

namespace shardtune::eval {

// From 0 to 100, as sacreBLEU's `sentence_chrf` computes it by default: the F2 score of runs of up to six characters,
// without white space. Unlike BLEU it suits one-word answers, and languages without spaces. Both texts are UTF-8.
double chrf(std::string_view answer, std::string_view reference);

}  // namespace shardtune::eval

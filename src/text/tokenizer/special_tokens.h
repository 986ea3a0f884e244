#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "text/tokenizer/added_tokens.h"

namespace shardtune::text::tokenizer {

struct SpecialTokens {
  AddedTokens added;
  std::map<std::string, std::string> by_role;
  std::vector<TokenId> start;
};

// Joins what `tokenizer_json` and the files beside it say, as transformers 5 does:
// - `added_tokens_decoder` in tokenizer_config.json adds tokens, and its settings win.
// - A token with a role becomes a special added token if it is not one yet.
// - special_tokens_map.json wins over a config without `added_tokens_decoder`. Otherwise it only fills gaps.
// - The start tokens come from the post-processor alone. `add_bos_token` in the config has no effect.
SpecialTokens read_special_tokens(const fs::path& folder, const Field& tokenizer_json, const Vocabulary& vocabulary);

}  // namespace shardtune::text::tokenizer

#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardtune::text::jinja {

enum class TokenKind { kText, kPrintBegin, kBlockBegin, kTagEnd, kName, kString, kInteger, kFloat, kSymbol, kEnd };

struct Token {
  TokenKind kind = TokenKind::kEnd;
  std::string text;  // A string has its escapes decoded, and a number its underscores removed.
  int line = 0;
};

// Cuts a template into tokens, the last of which is kEnd. Comments are dropped, and white space is trimmed as by
// Jinja with `trim_blocks` and `lstrip_blocks`.
std::vector<Token> tokenize(std::string_view source);

}  // namespace shardtune::text::jinja

#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"
#include "text/tokenizer/document.h"

namespace shardtune::text::tokenizer {

// Replaces `matches` with the matches in `text`: from left to right, and without overlap. A regular expression's may
// be empty. Safe to call from several threads.
using Pattern = std::function<void(std::string_view text, std::vector<TextSpan>& matches)>;

Pattern literal_pattern(std::string literal);

// In Oniguruma's syntax. `place` starts the InputError for an expression that is wrong, or too slow on some text.
Pattern regex_pattern(std::string_view expression, std::string place);

// Each character that passes the test is a match of its own.
Pattern character_pattern(bool (*test)(char32_t));

// From {"String": ...} or {"Regex": ...}.
Pattern read_pattern(const Field& field);

// Unicode's \w, for use inside brackets. Oniguruma's own \w differs on a few characters, such as ² and U+200D.
inline constexpr std::string_view kWordCharacters = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control})";

bool is_word_character(char32_t code);

}  // namespace shardtune::text::tokenizer

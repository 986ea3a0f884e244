#pragma once

#include <cstddef>
#include <string>
#include <string_view>

// Characters in UTF-8. Texts must be valid, except where a function says otherwise.
namespace shardtune::text::tokenizer {

inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

struct Character {
  char32_t code = 0;
  size_t begin = 0;
  size_t end = 0;
};

Character multibyte_character_at(std::string_view text, size_t begin);

inline Character character_at(std::string_view text, size_t begin) {
  const auto lead = static_cast<unsigned char>(text[begin]);
  return lead < 0x80 ? Character{lead, begin, begin + 1} : multibyte_character_at(text, begin);
}

Character character_before(std::string_view text, size_t end);

template <typename Visit>
void for_each_character(std::string_view text, const Visit& visit) {
  for (size_t at = 0; at < text.size();) {
    const Character character = character_at(text, at);
    visit(character);
    at = character.end;
  }
}

std::string to_utf8(char32_t code);
bool is_ascii(std::string_view text);

// Both take any bytes. The repair puts one U+FFFD for each truncated sequence and each stray byte.
size_t valid_utf8_length(std::string_view bytes);
std::string repair_utf8(std::string_view bytes);

bool is_whitespace(char32_t code);
bool is_numeric(char32_t code);
bool is_punctuation(char32_t code);  // With ASCII's symbols, such as $ and +.
bool is_mark(char32_t code);

// The far end of the whitespace that starts at `begin`, or that ends at `end`.
size_t skip_whitespace(std::string_view text, size_t begin);
size_t skip_whitespace_backwards(std::string_view text, size_t end);

}  // namespace shardtune::text::tokenizer

#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

namespace shardtune::text::tokenizer {
namespace {

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

// Negative if `bytes` do not start with a whole character.
utf8proc_ssize_t read_character(std::string_view bytes, utf8proc_int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()), std::ssize(bytes), &code);
}

// Whether more bytes could make a character of these. Past the second byte, any continuation will do.
bool could_be_completed(std::string_view bytes) {
  utf8proc_int32_t code = 0;
  return read_character(std::string(bytes) + "\x80\x80", code) > std::ssize(bytes);
}

bool category_between(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return first <= category && category <= last;
}

}  // namespace

Character multibyte_character_at(std::string_view text, size_t begin) {
  utf8proc_int32_t code = 0;
  const size_t length = read_character(text.substr(begin), code);
  return {static_cast<char32_t>(code), begin, begin + length};
}

Character character_before(std::string_view text, size_t end) {
  size_t begin = end - 1;
  while (is_continuation(text[begin])) --begin;
  return character_at(text, begin);
}

std::string to_utf8(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; });
}

size_t valid_utf8_length(std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t length = is_ascii(bytes.substr(at, 1)) ? 1 : read_character(bytes.substr(at), code);
    if (length < 0) break;
    at += length;
  }
  return at;
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = valid_utf8_length(bytes);
    text += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty()) return text;
    size_t broken = 1;
    while (broken < bytes.size() && could_be_completed(bytes.substr(0, broken + 1))) ++broken;
    text += kReplacementCharacter;
    bytes.remove_prefix(broken);
  }
}

bool is_whitespace(char32_t code) {
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         category_between(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_numeric(char32_t code) {
  if (code < 0x80) return code >= '0' && code <= '9';
  return category_between(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_punctuation(char32_t code) {
  return category_between(code, UTF8PROC_CATEGORY_PC, code < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO);
}

bool is_mark(char32_t code) { return category_between(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME); }

size_t skip_whitespace(std::string_view text, size_t begin) {
  while (begin < text.size()) {
    const Character next = character_at(text, begin);
    if (!is_whitespace(next.code)) break;
    begin = next.end;
  }
  return begin;
}

size_t skip_whitespace_backwards(std::string_view text, size_t end) {
  while (end > 0) {
    const Character previous = character_before(text, end);
    if (!is_whitespace(previous.code)) break;
    end = previous.begin;
  }
  return end;
}

}  // namespace shardtune::text::tokenizer

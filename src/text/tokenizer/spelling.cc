#include "text/tokenizer/spelling.h"

#include <charconv>

#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {
namespace {

// Bytes that print in Latin-1 stand for themselves. The others take the code points from 256 on, in order.
constexpr std::array<char32_t, 256> kCharacterOfByte = [] {
  std::array<char32_t, 256> characters{};
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool prints = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = prints ? byte : spare++;
  }
  return characters;
}();

constexpr std::array<std::optional<char>, 512> kByteOfCharacter = [] {
  std::array<std::optional<char>, 512> bytes{};
  for (size_t byte = 0; byte < 256; ++byte) bytes[kCharacterOfByte[byte]] = static_cast<char>(byte);
  return bytes;
}();

Metaspace::Prepend read_prepend_scheme(const Field& field) {
  // Older files say add_prefix_space instead, and some say both.
  const bool add_prefix_space = field["add_prefix_space"].boolean_or(true);
  const Field scheme = field["prepend_scheme"];
  const std::string name = scheme.string_or(add_prefix_space ? "always" : "never");
  if (name == "never") return Metaspace::Prepend::kNever;
  if (name != "always" && name != "first") scheme.fail_unsupported("always, first or never");
  if (!add_prefix_space) scheme.fail("must be \"never\" when add_prefix_space is false");
  return name == "first" ? Metaspace::Prepend::kFirst : Metaspace::Prepend::kAlways;
}

}  // namespace

const std::array<std::string, 256>& byte_level_alphabet() {
  static const std::array<std::string, 256> kAlphabet = [] {
    std::array<std::string, 256> alphabet;
    for (size_t byte = 0; byte < 256; ++byte) alphabet[byte] = to_utf8(kCharacterOfByte[byte]);
    return alphabet;
  }();
  return kAlphabet;
}

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

std::optional<std::string> byte_level_bytes(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const Character character = character_at(token, at);
    const auto byte = character.code < kByteOfCharacter.size() ? kByteOfCharacter[character.code] : std::nullopt;
    if (!byte) return std::nullopt;
    bytes += *byte;
    at = character.end;
  }
  return bytes;
}

Metaspace read_metaspace(const Field& field) {
  return {.marker = to_utf8(field["replacement"].character()),
          .prepend = read_prepend_scheme(field),
          .split = field["split"].boolean_or(true)};
}

}  // namespace shardtune::text::tokenizer

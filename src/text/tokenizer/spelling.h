#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "text/tokenizer/document.h"

// The two ways in which vocabularies spell text. Pre-tokenizers write them and decoders undo them.
namespace shardtune::text::tokenizer {

// Byte-level vocabularies spell each byte as one printable character, such as "Ġ" for a space.
const std::array<std::string, 256>& byte_level_alphabet();

// Nothing if `token` has a character outside that alphabet.
std::optional<std::string> byte_level_bytes(std::string_view token);

// The byte that a token such as "<0x0A>" stands for.
std::optional<char> fallback_byte(std::string_view token);

// SentencePiece-style vocabularies spell a space as `marker`, and most put one before the text.
struct Metaspace {
  enum class Prepend { kAlways, kFirst, kNever };  // kFirst: not after an added token.

  std::string marker;
  Prepend prepend = Prepend::kAlways;
  bool split = true;
};

Metaspace read_metaspace(const Field& field);

}  // namespace shardtune::text::tokenizer

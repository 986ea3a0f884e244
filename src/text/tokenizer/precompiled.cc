#include "text/tokenizer/precompiled.h"

#include <absl/strings/escaping.h>
#include <utf8proc.h>

#include <cstring>
#include <optional>

namespace shardtune::text::tokenizer {
namespace {

// The `tokenizers` library looks up a whole grapheme of up to this many bytes, and a longer one by its characters.
constexpr size_t kLongestWholeGrapheme = 5;

// The end of the extended grapheme cluster that starts at `begin`.
size_t grapheme_end(std::string_view text, size_t begin) {
  utf8proc_int32_t state = 0;
  Character last = character_at(text, begin);
  while (last.end < text.size()) {
    const Character next = character_at(text, last.end);
    if (utf8proc_grapheme_break_stateful(static_cast<utf8proc_int32_t>(last.code),
                                         static_cast<utf8proc_int32_t>(next.code), &state)) {
      break;
    }
    last = next;
  }
  return last.end;
}

// Stored as the size of a trie in four bytes, the trie, and the replacements, each of which ends in a zero byte.
// The trie is a double array as Darts-clone writes it, whose values are places among the replacements.
class CharacterMap {
 public:
  explicit CharacterMap(const Field& field) : field_(field) {
    std::string bytes;
    uint32_t trie_bytes = 0;
    if (!absl::Base64Unescape(field.string(), &bytes) || bytes.size() < sizeof trie_bytes) fail();
    std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
    if (trie_bytes == 0 || trie_bytes % sizeof(uint32_t) != 0 || trie_bytes > bytes.size() - sizeof trie_bytes) fail();
    units_.resize(trie_bytes / sizeof(uint32_t));
    std::memcpy(units_.data(), bytes.data() + sizeof trie_bytes, trie_bytes);
    replacements_ = bytes.substr(sizeof trie_bytes + trie_bytes);
    if (valid_utf8_length(replacements_) < replacements_.size()) fail();
  }

  void operator()(TrackedText& text) const {
    TrackedText mapped = text.blank();
    for (size_t begin = 0; begin < text.size();) {
      const TextSpan grapheme{begin, grapheme_end(text.view(), begin)};
      begin = grapheme.end;
      if (grapheme.end - grapheme.begin <= kLongestWholeGrapheme && replace(text, grapheme, mapped)) continue;
      for_each_character(slice(text.view(), grapheme), [&](const Character& character) {
        const TextSpan span{grapheme.begin + character.begin, grapheme.begin + character.end};
        if (!replace(text, span, mapped)) mapped.append_from(text, span);
      });
    }
    text = std::move(mapped);
  }

 private:
  // A unit's bits 0 to 7 are the byte that leads to it, and bit 8 says that a key ends there. Bits 10 and up lead to
  // its children, shifted by 8 if bit 9 is set. The child for the byte 0 is the key's value, and has bit 31 set.
  static constexpr uint32_t kEndsKey = 1U << 8;
  static constexpr uint32_t kIsValue = 1U << 31;
  static uint32_t offset_of(uint32_t unit) { return (unit >> 10) << ((unit & (1U << 9)) != 0 ? 8 : 0); }

  uint32_t unit_at(uint32_t place) const {
    if (place >= units_.size()) fail();
    return units_[place];
  }

  // That of the shortest key with which `text` starts. As in the library, it stands for all of `text`.
  std::optional<std::string_view> replacement_for(std::string_view text) const {
    uint32_t children = offset_of(units_.front());
    for (const unsigned char byte : text.substr(0, text.find('\0'))) {
      const uint32_t place = children ^ byte;
      const uint32_t unit = unit_at(place);
      if ((unit & (kIsValue | 0xFF)) != byte) break;
      children = place ^ offset_of(unit);
      if ((unit & kEndsKey) == 0) continue;
      const size_t begin = unit_at(children) & ~kIsValue;
      if (begin > replacements_.size() || (replacements_[begin] & 0xC0) == 0x80) fail();
      return replacements_.c_str() + begin;
    }
    return std::nullopt;
  }

  // Returns whether the table has a replacement for `span`. Its characters come from those of `span` in turn, and any
  // further ones from the last.
  bool replace(const TrackedText& text, TextSpan span, TrackedText& mapped) const {
    const std::optional<std::string_view> replacement = replacement_for(slice(text.view(), span));
    if (!replacement) return false;
    size_t source = span.begin;
    for_each_character(*replacement, [&](const Character& character) {
      mapped.append(slice(*replacement, {character.begin, character.end}), text.origin(source));
      if (const size_t next = character_at(text.view(), source).end; next < span.end) source = next;
    });
    return true;
  }

  [[noreturn]] void fail() const { field_.fail("is not SentencePiece's table of replacements in base64"); }

  Field field_;
  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace

Normalizer::Step read_precompiled(const Field& charsmap) { return CharacterMap(charsmap); }

}  // namespace shardtune::text::tokenizer

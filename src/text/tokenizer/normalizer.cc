#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>

#include "text/tokenizer/normal_form.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/precompiled.h"

namespace shardtune::text::tokenizer {
namespace {

Normalizer::Step prepend(std::string prefix) {
  return [prefix = std::move(prefix)](TrackedText& text) {
    if (text.size() == 0) return;
    TrackedText longer = text.blank();
    longer.append(prefix, text.origin(0));
    longer.append_from(text, {0, text.size()});
    text = std::move(longer);
  };
}

Normalizer::Step strip(bool left, bool right) {
  return [=](TrackedText& text) {
    const size_t begin = left ? skip_whitespace(text.view(), 0) : 0;
    const size_t end = right ? skip_whitespace_backwards(text.view(), text.size()) : text.size();
    text = text.part({begin, std::max(begin, end)});
  };
}

Normalizer::Step map_characters(std::string (*replacement)(char32_t)) {
  return [replacement](TrackedText& text) {
    TrackedText mapped = text.blank();
    for_each_character(text.view(), [&](const Character& character) {
      mapped.append(replacement(character.code), text.origin(character.begin));
    });
    text = std::move(mapped);
  };
}

std::string lowercase(char32_t code) {
  // The one capital whose lower case has two characters.
  if (code == U'İ') return "i\u0307";
  return to_utf8(utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
}

std::string unless_mark(char32_t code) { return is_mark(code) ? "" : to_utf8(code); }

// SentencePiece's cleaning for translation: odd spaces become plain ones, and control characters go.
std::string cleaned_for_translation(char32_t code) {
  constexpr std::u32string_view kSpaces = U"\t\n\f\r\u1680\u2028\u2029\u2581\uFEFF\uFFFD";
  if (kSpaces.find(code) != std::u32string_view::npos || (code >= 0x200B && code <= 0x200F)) return " ";
  const bool is_control = (code > 0 && code < 0x20) || code == 0x7F || code == 0x8F || code == 0x9F;
  return is_control ? "" : to_utf8(code);
}

Normalizer::Step read_normalizer_step(const Field& field) {
  const std::string type = field["type"].string();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const NormalForm form{.composed = type.ends_with('C'), .compatible = type.starts_with("NFK")};
    return [form](TrackedText& text) { apply_normal_form(form, text); };
  }
  if (type == "Prepend") return prepend(field["prepend"].string());
  if (type == "Replace") return read_replace(field);
  if (type == "Strip") return strip(field["strip_left"].boolean(), field["strip_right"].boolean());
  if (type == "Lowercase") return map_characters(lowercase);
  if (type == "StripAccents") return map_characters(unless_mark);
  if (type == "Nmt") return map_characters(cleaned_for_translation);
  if (type == "Precompiled") return read_precompiled(field["precompiled_charsmap"]);
  field["type"].fail_unsupported(
      "NFC, NFD, NFKC, NFKD, Prepend, Replace, Strip, Lowercase, StripAccents, Nmt or Precompiled");
}

}  // namespace

Normalizer::Step read_replace(const Field& field) {
  return [pattern = read_pattern(field["pattern"]), content = field["content"].string()](TrackedText& text) {
    if (text.size() == 0) return;
    std::vector<TextSpan> matches;
    pattern(text.view(), matches);
    if (matches.empty()) return;
    TrackedText replaced = text.blank();
    size_t done = 0;
    for (const TextSpan match : matches) {
      replaced.append_from(text, {done, match.begin});
      // As in Python, the replacement comes from the last character of the match. Metaspace's "first" can tell.
      const size_t start = text.origin(0).begin;
      replaced.append(content, match.end > 0 ? text.origin(match.end - 1) : TextSpan{start, start});
      done = match.end;
    }
    replaced.append_from(text, {done, text.size()});
    text = std::move(replaced);
  };
}

Normalizer read_normalizer(const Field& field) {
  Normalizer normalizer;
  for (const Field& component : components_of(field, "normalizers")) normalizer.add(read_normalizer_step(component));
  return normalizer;
}

}  // namespace shardtune::text::tokenizer

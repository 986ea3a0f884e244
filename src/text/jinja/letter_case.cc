#include "text/jinja/letter_case.h"

#include <utf8proc.h>

#include <array>

#include "text/jinja/strings.h"

namespace shardtune::text::jinja {
namespace {

using Code = utf8proc_int32_t;

enum class Case { kNone, kLower, kUpper, kTitle };

constexpr Code kCapitalIWithDot = 0x130;
constexpr Code kIotaBelow = 0x345;
constexpr Code kCapitalSigma = 0x3A3;
constexpr Code kIota = 0x3B9;
constexpr Code kFinalSigma = 0x3C2;

Case case_of(Code code) {
  const utf8proc_category_t category = utf8proc_category(code);
  if (category == UTF8PROC_CATEGORY_LT) return Case::kTitle;
  // Some characters that are no letters have a case too, such as the Roman numerals.
  if (category == UTF8PROC_CATEGORY_LU || utf8proc_tolower(code) != code) return Case::kUpper;
  if (category == UTF8PROC_CATEGORY_LL || utf8proc_toupper(code) != code) return Case::kLower;
  return code == U'ª' || code == U'º' ? Case::kLower : Case::kNone;
}

bool is_case_ignorable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<Code>(code));
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_LM || category == UTF8PROC_CATEGORY_SK ||
         std::u32string_view(U"'.:\u00B7\u0387\u2018\u2019\u2024\u2027").find(code) != std::u32string_view::npos;
}

bool ends_word(std::string_view before, std::string_view after) {
  while (!before.empty() && is_case_ignorable(last_character(before).code)) {
    before.remove_suffix(last_character(before).bytes);
  }
  while (!after.empty() && is_case_ignorable(first_character(after).code)) {
    after.remove_prefix(first_character(after).bytes);
  }
  return !before.empty() && case_of(static_cast<Code>(last_character(before).code)) != Case::kNone &&
         (after.empty() || case_of(static_cast<Code>(first_character(after).code)) == Case::kNone);
}

// utf8proc maps case one to one. The characters whose capital is several are those that case folding expands.
void append_capital(std::string& out, Code code, Case wanted) {
  std::array<Code, 4> folded{};
  const utf8proc_ssize_t count =
      case_of(code) == Case::kUpper
          ? 1
          : utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  const bool title = wanted == Case::kTitle;
  if (count <= 1 || (title && case_of(utf8proc_totitle(code)) == Case::kTitle)) {
    append_character(out, title ? utf8proc_totitle(code) : utf8proc_toupper(code));
    return;
  }
  bool raise = true;
  for (utf8proc_ssize_t i = 0; i < count; ++i) {
    const Code part = folded[i];
    append_character(out, raise ? utf8proc_toupper(part) : part == kIota ? kIotaBelow : part);
    if (title && case_of(part) != Case::kNone) raise = false;
  }
}

// `choose` gives a character's new case from whether it is the first, and whether it follows a cased one.
std::string convert(std::string_view text, Case (*choose)(bool first, bool in_word)) {
  std::string out;
  bool in_word = false;
  for (size_t at = 0; at < text.size();) {
    const Character character = first_character(text.substr(at));
    const auto code = static_cast<Code>(character.code);
    if (const Case wanted = choose(at == 0, in_word); wanted != Case::kLower) {
      append_capital(out, code, wanted);
    } else if (code == kCapitalIWithDot) {
      out += "i\u0307";
    } else if (code == kCapitalSigma && ends_word(text.substr(0, at), text.substr(at + character.bytes))) {
      append_character(out, kFinalSigma);
    } else {
      append_character(out, utf8proc_tolower(code));
    }
    in_word = case_of(code) != Case::kNone;
    at += character.bytes;
  }
  return out;
}

bool has_only(std::string_view text, Case wanted) {
  bool found = false;
  for (; !text.empty(); text.remove_prefix(first_character(text).bytes)) {
    const Case actual = case_of(static_cast<Code>(first_character(text).code));
    if (actual != Case::kNone && actual != wanted) return false;
    found = found || actual == wanted;
  }
  return found;
}

}  // namespace

std::string to_lower(std::string_view text) {
  return convert(text, [](bool, bool) { return Case::kLower; });
}

std::string to_upper(std::string_view text) {
  return convert(text, [](bool, bool) { return Case::kUpper; });
}

std::string capitalize(std::string_view text) {
  return convert(text, [](bool first, bool) { return first ? Case::kTitle : Case::kLower; });
}

std::string to_title(std::string_view text) {
  return convert(text, [](bool, bool in_word) { return in_word ? Case::kLower : Case::kTitle; });
}

bool is_lower(std::string_view text) { return has_only(text, Case::kLower); }

bool is_upper(std::string_view text) { return has_only(text, Case::kUpper); }

}  // namespace shardtune::text::jinja

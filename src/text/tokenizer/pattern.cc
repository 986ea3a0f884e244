#include "text/tokenizer/pattern.h"

#include <oniguruma.h>

#include <array>
#include <memory>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {
namespace {

const OnigUChar* bytes_of(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.empty() ? "" : text.data());
}

std::string error_text(int status, OnigErrorInfo details = {}) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> text{};
  const int length = onig_error_code_to_str(text.data(), status, &details);
  return {text.begin(), text.begin() + length};
}

class Regex {
 public:
  Regex(std::string_view expression, std::string place) : place_(std::move(place)) {
    // Oniguruma can match in several threads at once, but not compile.
    static std::mutex compiling;
    const std::scoped_lock lock(compiling);
    OnigEncoding encoding = ONIG_ENCODING_UTF8;
    onig_initialize(&encoding, 1);
    OnigRegex compiled = nullptr;
    OnigErrorInfo details{};
    const OnigUChar* begin = bytes_of(expression);
    const int status = onig_new(&compiled, begin, begin + expression.size(), ONIG_OPTION_NONE, encoding,
                                ONIG_SYNTAX_DEFAULT, &details);
    if (status != ONIG_NORMAL) {
      throw InputError("{}: {:?} is not a regular expression ({}); repair the file or fetch it again", place_,
                       expression, error_text(status, details));
    }
    compiled_.reset(compiled, onig_free);
  }

  void operator()(std::string_view text, std::vector<TextSpan>& matches) const {
    matches.clear();
    size_t from = 0;
    while (const std::optional<TextSpan> match = find(text, from)) {
      // An empty match right after another match does not count.
      if (matches.empty() || match->end > matches.back().end) {
        matches.push_back(*match);
        from = match->end;
      } else if (from < text.size()) {
        from = character_at(text, from).end;
      } else {
        break;
      }
    }
  }

 private:
  std::optional<TextSpan> find(std::string_view text, size_t from) const {
    thread_local const std::unique_ptr<OnigRegion, void (*)(OnigRegion*)> region(
        onig_region_new(), [](OnigRegion* used) { onig_region_free(used, 1); });
    const OnigUChar* begin = bytes_of(text);
    const OnigUChar* end = begin + text.size();
    const int status = onig_search(compiled_.get(), begin, end, begin + from, end, region.get(), ONIG_OPTION_NONE);
    if (status == ONIG_MISMATCH) return std::nullopt;
    if (status < 0) {
      throw InputError("{}: the regular expression gave up ({}) on the text {:.40?}; shorten that text", place_,
                       error_text(status), text.substr(from));
    }
    return TextSpan{static_cast<size_t>(region->beg[0]), static_cast<size_t>(region->end[0])};
  }

  std::shared_ptr<OnigRegexType> compiled_;
  std::string place_;
};

}  // namespace

Pattern literal_pattern(std::string literal) {
  if (literal.empty()) return regex_pattern("", "the empty pattern");
  return [literal = std::move(literal)](std::string_view text, std::vector<TextSpan>& matches) {
    matches.clear();
    for (size_t at = text.find(literal); at != std::string_view::npos; at = text.find(literal, at + literal.size())) {
      matches.push_back({at, at + literal.size()});
    }
  };
}

Pattern regex_pattern(std::string_view expression, std::string place) { return Regex(expression, std::move(place)); }

Pattern character_pattern(bool (*test)(char32_t)) {
  return [test](std::string_view text, std::vector<TextSpan>& matches) {
    matches.clear();
    for_each_character(text, [&](const Character& character) {
      if (test(character.code)) matches.push_back({character.begin, character.end});
    });
  };
}

Pattern read_pattern(const Field& field) {
  if (field.has("Regex")) return regex_pattern(field["Regex"].string(), field.place());
  return literal_pattern(field["String"].string());
}

bool is_word_character(char32_t code) {
  static const Pattern kWord = regex_pattern(fmt::format("[{}]", kWordCharacters), "single_word");
  std::vector<TextSpan> matches;
  kWord(to_utf8(code), matches);
  return !matches.empty();
}

}  // namespace shardtune::text::tokenizer

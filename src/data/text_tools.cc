#include "data/text_tools.h"

#include <fmt/format.h>

#include <cctype>

#include "text/tokenizer/unicode.h"

namespace shardtune::data {

std::string_view trimmed(std::string_view text) {
  if (is_blank(text)) return {};
  const size_t begin = text.find_first_not_of(kWhitespace);
  return text.substr(begin, text.find_last_not_of(kWhitespace) + 1 - begin);
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& c : lowered) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lowered;
}

std::string excerpt(std::string_view text) {
  std::string start = fmt::format("{:.60}", text);
  if (start.size() < text.size()) start += "...";
  return fmt::format("{:?}", start);
}

bool is_utf8(std::string_view text) { return text::tokenizer::valid_utf8_length(text) == text.size(); }

}  // namespace shardtune::data

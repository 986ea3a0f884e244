#include "reward/final_number.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/trim.h"

namespace shardtune::reward {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789";

// One spelling for what has several. Every currency becomes $, and a typesetter's space between thousands ~.
std::string plainly_spelt(std::string_view text) {
  return absl::StrReplaceAll(text, {{"{,}", ","},
                                    {"\\!", ""},
                                    {"\\,", "~"},
                                    {"\u00A0", "~"},
                                    {"\u2009", "~"},
                                    {"\u202F", "~"},
                                    {"\\$", "$"},
                                    {"€", "$"},
                                    {"£", "$"},
                                    {"¥", "$"},
                                    {"₹", "$"},
                                    {"\\%", "%"},
                                    {"\u2212", "-"},
                                    {"\u2013", "-"},
                                    {"\\dfrac", "\\frac"},
                                    {"\\tfrac", "\\frac"},
                                    {"\\fbox", "\\boxed"},
                                    {"\\times", "×"},
                                    {"\\cdot", "×"},
                                    {"\u2044", "/"},
                                    {"½", " 1/2"},
                                    {"⅓", " 1/3"},
                                    {"⅔", " 2/3"},
                                    {"¼", " 1/4"},
                                    {"¾", " 3/4"},
                                    {"０", "0"},
                                    {"１", "1"},
                                    {"２", "2"},
                                    {"３", "3"},
                                    {"４", "4"},
                                    {"５", "5"},
                                    {"６", "6"},
                                    {"７", "7"},
                                    {"８", "8"},
                                    {"９", "9"}});
}

// The functions below take what they read off the front of `text`, and leave it as it is if they find nothing.

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of(kDigits));
  text.remove_prefix(digits.size());
  return digits;
}

// With the spaces around it.
bool take_symbol(std::string_view& text, std::string_view symbol) {
  std::string_view rest = trim_start(text, " ");
  if (!absl::ConsumePrefix(&rest, symbol)) return false;
  text = trim_start(rest, " ");
  return true;
}

// 7, 1,234.50, .5 or 1e-3.
std::optional<Number> take_decimal(std::string_view& text) {
  std::string whole(take_digits(text));
  const bool may_have_groups = !whole.empty() && whole.size() <= 3 && whole[0] != '0';
  for (std::string_view rest = text; may_have_groups && (rest.starts_with(',') || rest.starts_with('~')); text = rest) {
    rest.remove_prefix(1);
    const std::string_view group = take_digits(rest);
    if (group.size() != 3) break;
    whole += group;
  }
  std::string written = whole;
  if (text.size() > 1 && text[0] == '.' && absl::ascii_isdigit(text[1])) {
    text.remove_prefix(1);
    written.append(".").append(take_digits(text));
  }
  if (written.empty()) return std::nullopt;
  if (std::string_view rest = text; absl::ConsumePrefix(&rest, "e") || absl::ConsumePrefix(&rest, "E")) {
    const bool is_negative = absl::ConsumePrefix(&rest, "-");
    if (!is_negative) absl::ConsumePrefix(&rest, "+");
    if (const std::string_view exponent = take_digits(rest); !exponent.empty()) {
      written.append(is_negative ? "e-" : "e").append(exponent);
      text = rest;
    }
  }
  Number number{.digits = written == whole ? std::string(trim_start(whole, "0")) : ""};
  return absl::SimpleAtod(written, &number.value) ? std::optional(number) : std::nullopt;
}

std::optional<double> take_signed(std::string_view& text) {
  std::string_view rest = text;
  const double sign = absl::ConsumePrefix(&rest, "-") ? -1 : 1;
  const std::optional<Number> number = take_decimal(rest);
  if (!number) return std::nullopt;
  text = rest;
  return sign * number->value;
}

// An argument in LaTeX: {-12}, or one digit.
std::optional<double> take_argument(std::string_view& text) {
  std::string_view rest = trim_start(text, " ");
  if (!rest.empty() && absl::ascii_isdigit(rest[0])) {
    text = rest.substr(1);
    return rest[0] - '0';
  }
  if (!take_symbol(rest, "{")) return std::nullopt;
  const std::optional<double> value = take_signed(rest);
  if (!value || !take_symbol(rest, "}")) return std::nullopt;
  text = rest;
  return value;
}

// 3/4 or \frac{3}{4}.
std::optional<double> take_fraction(std::string_view& text) {
  std::string_view rest = text;
  std::optional<double> above;
  std::optional<double> below;
  if (absl::ConsumePrefix(&rest, "\\frac")) {
    above = take_argument(rest);
    below = take_argument(rest);
  } else if (const std::optional<Number> first = take_decimal(rest); first && take_symbol(rest, "/")) {
    above = first->value;
    below = take_signed(rest);
  }
  if (!above || !below) return std::nullopt;
  text = rest;
  return *above / *below;
}

// ^8 or ^{-8}.
std::optional<double> take_exponent(std::string_view& text) {
  std::string_view rest = text;
  if (!absl::ConsumePrefix(&rest, "^")) return std::nullopt;
  const std::optional<double> exponent = rest.starts_with('{') ? take_argument(rest) : take_signed(rest);
  if (exponent) text = rest;
  return exponent;
}

// Any of those, 1 1/2, 2^{10} or 3 × 10^8.
std::optional<Number> take_number(std::string_view& text) {
  if (const std::optional<double> fraction = take_fraction(text)) return Number{*fraction};
  std::optional<Number> number = take_decimal(text);
  if (!number) return std::nullopt;
  if (const std::optional<double> exponent = take_exponent(text)) return Number{std::pow(number->value, *exponent)};
  if (std::string_view rest = text; take_symbol(rest, "×") && absl::ConsumePrefix(&rest, "10")) {
    if (const std::optional<double> exponent = take_exponent(rest)) {
      text = rest;
      return Number{number->value * std::pow(10, *exponent)};
    }
  }
  std::string_view rest = trim_start(text, " ");
  const std::optional<double> part = number->digits.empty() ? std::nullopt : take_fraction(rest);
  if (!part || *part <= 0 || *part >= 1) return number;
  text = rest;
  return Number{number->value + *part};
}

// As in H2O, cm^2 and x_{1}. A LaTeX command such as \approx may touch a number.
bool is_part_of_word(std::string_view before) {
  absl::ConsumeSuffix(&before, "-");
  const std::string_view outside = absl::StripSuffix(before, "{");
  if (outside.ends_with('^') || (outside.ends_with('_') && outside.size() < before.size())) return true;
  const auto start = std::ranges::find_if_not(before.rbegin(), before.rend(), absl::ascii_isalpha);
  return start != before.rbegin() && (start == before.rend() || *start != '\\');
}

// A minus that touches what is before it subtracts, or makes a range.
bool ends_in_minus_sign(std::string_view before) {
  before = trim_end(before, "$");
  if (!absl::ConsumeSuffix(&before, "-")) return false;
  return before.empty() || (!absl::ascii_isdigit(before.back()) && before.back() != ')' && before.back() != '-');
}

struct Found {
  Number number;
  size_t begin;
  size_t end;
};

std::vector<Found> numbers_in(std::string_view text) {
  std::vector<Found> all;
  for (size_t at = 0; (at = text.find_first_of("0123456789.\\", at)) != kNowhere;) {
    const std::string_view before = text.substr(0, at);
    const bool is_full_stop = text[at] == '.' && at > 0 && (absl::ascii_isalnum(text[at - 1]) || text[at - 1] == '.');
    std::string_view rest = text.substr(at);
    std::optional<Number> number = is_full_stop ? std::nullopt : take_number(rest);
    at = number ? text.size() - rest.size() : at + 1;
    if (!number || is_part_of_word(before)) continue;
    if (ends_in_minus_sign(before)) number->value = -number->value;
    all.push_back({*number, before.size(), at});
  }
  return all;
}

// What lies between the brace that `text` follows and its partner, or the end.
std::string_view up_to_closing_brace(std::string_view text) {
  int depth = 1;
  for (size_t at = 0; at < text.size(); ++at) {
    depth += text[at] == '{' ? 1 : text[at] == '}' ? -1 : 0;
    if (depth == 0) return text.substr(0, at);
  }
  return text;
}

// GSM8K's last line, "#### 18". Markdown's headings, such as "#### Step 2" and "#### 2. Add them", are none.
std::optional<std::string_view> after_hashes(std::string_view text) {
  const size_t at = text.rfind("####");
  if (at == kNowhere) return std::nullopt;
  std::string_view line = trim_start(text.substr(at), "# \t\r\n");
  line = line.substr(0, line.find('\n'));
  const std::vector<Found> numbers = numbers_in(line);
  if (numbers.empty() || !trim(line.substr(0, numbers[0].begin), " *$+-").empty()) return std::nullopt;
  const std::string_view rest = line.substr(numbers[0].end);
  const bool is_heading = rest.find_first_of(".):") == 0 && std::ranges::any_of(rest, absl::ascii_isalpha);
  return is_heading ? std::nullopt : std::optional(line);
}

// The last of the marked answers.
std::optional<std::string_view> marked_answer(std::string_view text) {
  std::optional<std::string_view> last = after_hashes(text);
  const auto consider = [&](std::string_view marked) {
    if (!last || marked.data() > last->data()) last = marked;
  };
  if (const size_t at = text.rfind("\\boxed"); at != kNowhere) {
    std::string_view rest = text.substr(at + std::string_view("\\boxed").size());
    consider(take_symbol(rest, "{") ? up_to_closing_brace(rest) : rest.substr(0, rest.find_first_of("$\n")));
  }
  if (const size_t at = text.rfind("<answer>"); at != kNowhere) {
    const std::string_view rest = text.substr(at + std::string_view("<answer>").size());
    consider(rest.substr(0, rest.find("</answer>")));
  }
  return last;
}

// Several numbers would let a model hedge.
std::optional<Number> only_number(std::string_view answer) {
  answer.remove_prefix(answer.rfind('=') + 1);
  for (const std::string_view symbol : {"\\sqrt", "\\pi", "√", "π"}) {
    if (absl::StrContains(answer, symbol)) return std::nullopt;
  }
  const std::vector<Found> numbers = numbers_in(answer);
  if (numbers.size() != 1) return std::nullopt;
  const bool is_in_other_fraction = absl::StrContains(answer.substr(0, numbers[0].begin), "\\frac");
  return is_in_other_fraction ? std::nullopt : std::optional(numbers[0].number);
}

bool is_prose(std::string_view text) {
  constexpr int kFewestWords = 4;
  const std::vector<std::string_view> parts = absl::StrSplit(text, absl::ByAnyChar(" \n"), absl::SkipEmpty());
  const auto is_letter = [](unsigned char c) { return absl::ascii_isalpha(c) || c >= 0x80; };
  // Some scripts have no spaces.
  const auto beyond_ascii = std::ranges::count_if(text, [](unsigned char c) { return c >= 0xC0; });
  return std::ranges::count_if(parts, [&](std::string_view part) { return is_letter(part[0]); }) >= kFewestWords ||
         beyond_ascii >= int64_t{2} * kFewestWords;
}

// As in 1.234.567, or without any mark.
bool is_grouped_by(char mark, std::string_view whole) {
  const std::vector<std::string_view> groups = absl::StrSplit(whole, mark);
  if (groups.size() == 1) return true;
  return groups[0].size() <= 3 && !whole.starts_with('0') &&
         std::all_of(groups.begin() + 1, groups.end(), [](std::string_view group) { return group.size() == 3; });
}

// `run` is digits with points and commas between them.
std::string with_decimal_point(std::string_view run, bool is_certain) {
  const size_t comma = run.find(',');
  const std::string_view whole = run.substr(0, comma);
  const std::string_view fraction = comma == kNowhere ? "" : run.substr(comma + 1);
  const bool fits_comma = is_grouped_by('.', whole) && fraction.find_first_of(".,") == kNowhere;
  const auto points = std::ranges::count(whole, '.');
  const bool fits_point = comma == kNowhere ? points <= 1 : points == 0 && is_grouped_by(',', run);
  if (!fits_comma || (fits_point && !is_certain)) return std::string(run);
  return absl::StrReplaceAll(run, {{".", ""}, {",", "."}});
}

}  // namespace

bool Number::equals(const Number& other) const {
  if (!digits.empty() && !other.digits.empty()) return digits == other.digits && (value < 0) == (other.value < 0);
  const double size = std::max(std::abs(value), std::abs(other.value));
  return std::isfinite(size) && std::abs(value - other.value) <= 1e-12 * size;
}

std::optional<Number> final_number(std::string_view text) {
  const std::string plain = plainly_spelt(text);
  if (const std::optional<std::string_view> marked = marked_answer(plain)) return only_number(*marked);
  const std::vector<Found> numbers = numbers_in(plain);
  return numbers.empty() ? std::nullopt : std::optional(numbers.back().number);
}

std::optional<Number> expected_number(std::string_view text) {
  const std::string plain = plainly_spelt(text);
  if (const std::optional<std::string_view> marked = marked_answer(plain)) return only_number(*marked);
  if (!is_prose(plain)) return only_number(plain);
  const std::vector<Found> numbers = numbers_in(plain);
  if (numbers.empty()) return std::nullopt;
  if (numbers.size() > 1) {
    const size_t end = numbers[numbers.size() - 2].end;
    if (numbers.back().begin <= end + 1 && plain[end] != '=' && plain[end] != '\n') return std::nullopt;
  }
  return numbers.back().number;
}

std::string with_decimal_points(std::string_view text, bool is_certain) {
  const std::string plain = absl::StrReplaceAll(text, {{"{,}", ","}});
  std::string written;
  std::string_view rest = plain;
  for (size_t at = 0; (at = rest.find_first_of(kDigits)) != kNowhere;) {
    const std::string_view run = trim_end(rest.substr(at, rest.find_first_not_of("0123456789.,", at) - at), ".,");
    written.append(rest.substr(0, at)).append(with_decimal_point(run, is_certain));
    rest.remove_prefix(at + run.size());
  }
  return written.append(rest);
}

bool is_quantity(std::string_view text) {
  const std::string plain = plainly_spelt(text);
  const std::string_view bare = trim_start(plain, " \t\r\n$+-");
  const std::vector<Found> numbers = numbers_in(bare);
  if (numbers.size() != 1 || numbers[0].begin != 0 || !only_number(bare)) return false;
  const std::string_view unit = bare.substr(numbers[0].end);
  return unit.starts_with(' ') || unit.starts_with('~') || unit.starts_with("°");
}

bool is_numeric_answer(std::string_view text) {
  const std::string plain = plainly_spelt(text);
  if (const std::optional<std::string_view> marked = marked_answer(plain)) return only_number(*marked).has_value();
  const std::string_view bare = trim_end(trim_start(plain, " \t\r\n$+-"), " \t\r\n$%.");
  const std::vector<Found> numbers = numbers_in(bare);
  return numbers.size() == 1 && numbers[0].begin == 0 && numbers[0].end == bare.size();
}

}  // namespace shardtune::reward

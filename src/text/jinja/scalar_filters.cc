// Jinja's filters on strings, numbers and single values.
#include <array>
#include <charconv>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/format.h"
#include "text/jinja/letter_case.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/jinja/to_json.h"

namespace shardtune::text::jinja {
namespace {

template <auto kConvert>
Value converted(const Value& value, Arguments& /*arguments*/) {
  const Text text = to_text(value);
  return Text(kConvert(text.view()), text.is_markup());
}

Value string(const Value& value, Arguments& /*arguments*/) { return to_text(value); }

Value safe(const Value& value, Arguments& /*arguments*/) { return Text(to_string(value), true); }

Value escape(const Value& value, Arguments& /*arguments*/) {
  const Text text = to_text(value);
  return text.is_markup() ? text : Text(escape_html(text.view()), true);
}

Value trim(const Value& value, Arguments& arguments) {
  const Text text = to_text(value);
  return text.part(strip(text.view(), arguments.take("chars", nullptr).as_text_or_none()));
}

Value replaced(const Value& value, Arguments& arguments) {
  const Text from = to_text(arguments.take("old"));
  const Text to = to_text(arguments.take("new"));
  const Value limit = arguments.take("count", nullptr);
  return replace(to_text(value).view(), from.view(), to.view(), limit.is_none() ? -1 : limit.as_integer());
}

// Unlike the method of that name, this starts words only after white space, hyphens and opening brackets.
Value title(const Value& value, Arguments& /*arguments*/) {
  const Text text = to_text(value);
  std::string out;
  std::string word;
  const auto end_word = [&] {
    const size_t initial = byte_offset(word, 1);
    out += to_upper(word.substr(0, initial)) + to_lower(word.substr(initial));
    word.clear();
  };
  for (const std::string_view character : split_characters(text.view())) {
    const bool separates = strip(character).empty() || strip(character, "-({[<").empty();
    if (separates) end_word();
    (separates ? out : word) += character;
  }
  end_word();
  return out;
}

Value indent(const Value& value, Arguments& arguments) {
  const Value width = arguments.take("width", int64_t{4});
  const bool first = arguments.take("first", false).truthy();
  const bool blank = arguments.take("blank", false).truthy();
  const std::string margin = width.text() != nullptr ? to_string(width) : repeat(" ", width.as_integer());
  const std::string text = to_string(value.as_text()) + "\n";
  std::string out;
  for (const std::string_view line : split_lines(text, false)) {
    const bool is_first = line.data() == text.data();
    if (!is_first) out += '\n';
    if (is_first ? first : blank || !line.empty()) out += margin;
    out += line;
    check_text_size(out.size());
  }
  return Text(std::move(out), value.as_text().is_markup());
}

Value format(const Value& value, Arguments& arguments) {
  const bool by_position = arguments.has_positional();
  return format_percent(to_text(value), by_position ? Value(arguments.take_all_positional(), ListKind::kTuple)
                                                    : Value(arguments.take_all_named()));
}

Value default_value(const Value& value, Arguments& arguments) {
  const Value fallback = arguments.take("default_value", Text());
  const bool also_if_false = arguments.take("boolean", false).truthy();
  return value.is_undefined() || (also_if_false && !value.truthy()) ? fallback : value;
}

// Python's `int(text)` or `float(text)`.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  text = strip(text);
  const auto is_digit = [&](size_t i) { return i < text.size() && text[i] >= '0' && text[i] <= '9'; };
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string digits;
  for (size_t i = 0; i < text.size(); ++i) {
    if (!is_digit(i) && is_decimal(first_character(text.substr(i)).code)) unsupported("reading non-ASCII digits");
    if (text[i] != '_' || !is_digit(i - 1) || !is_digit(i + 1)) digits += text[i];
  }
  Number number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (end != digits.data() + digits.size() || error == std::errc::invalid_argument) return std::nullopt;
  if (error != std::errc()) unsupported("a number beyond 64 bits");
  return number;
}

std::optional<double> read_float(const Value& value) {
  value.require_defined();
  if (value.is_number()) return value.as_float();
  return value.text() != nullptr ? parse_number<double>(value.text()->view()) : std::nullopt;
}

Value to_float(const Value& value, Arguments& arguments) {
  const Value fallback = arguments.take("default", 0.0);
  const std::optional<double> number = read_float(value);
  return number ? *number : fallback;
}

Value to_integer(const Value& value, Arguments& arguments) {
  const Value fallback = arguments.take("default", int64_t{0});
  if (arguments.take("base", int64_t{10}).as_integer() != 10) unsupported("int with a base other than 10");
  if (value.is_integer()) return value.as_integer();
  if (const Text* text = value.text()) {
    if (const std::optional<int64_t> integer = parse_number<int64_t>(text->view())) return *integer;
  }
  const std::optional<double> number = read_float(value);
  return number && std::isfinite(*number) ? truncate(*number) : fallback;
}

Value absolute(const Value& value, Arguments& /*arguments*/) {
  if (value.is_float()) return std::abs(value.as_float());
  return apply(value.as_integer() < 0 ? Operator::kSubtract : Operator::kAdd, int64_t{0}, value);
}

Value rounded(const Value& value, Arguments& arguments) {
  const int64_t precision = arguments.take("precision", int64_t{0}).as_integer();
  const std::string method = to_string(arguments.take("method", Text::borrow("common")));
  if (precision < 0 || precision > 18) unsupported("rounding to fewer than 0 or more than 18 places");
  if (method == "ceil" || method == "floor") {
    const double scale = std::pow(10.0, static_cast<double>(precision));
    const double scaled = value.as_float() * scale;
    return static_cast<double>(truncate(method == "ceil" ? std::ceil(scaled) : std::floor(scaled))) / scale;
  }
  if (method != "common") fail("the method of rounding must be common, ceil or floor");
  if (!value.is_float()) return value.as_integer();
  // Going through decimal digits rounds the exact binary value, as Python does: 2.675 becomes 2.67.
  const Text pattern("%." + std::to_string(precision) + "f");
  return parse_number<double>(format_percent(pattern, value)).value_or(0);
}

constexpr auto kFilters = std::to_array<Builtin>({
    {"trim", trim},
    {"tojson", to_json},
    {"string", string},
    {"default", default_value},
    {"d", default_value},
    {"safe", safe},
    {"escape", escape},
    {"e", escape},
    {"lower", converted<to_lower>},
    {"upper", converted<to_upper>},
    {"capitalize", converted<capitalize>},
    {"title", title},
    {"replace", replaced},
    {"indent", indent},
    {"format", format},
    {"int", to_integer},
    {"float", to_float},
    {"abs", absolute},
    {"round", rounded},
    // clang-format off
    {"attr"}, {"center"}, {"filesizeformat"}, {"forceescape"}, {"pprint"}, {"striptags"}, {"truncate"},
    {"urlencode"}, {"urlize"}, {"wordcount"}, {"wordwrap"}, {"xmlattr"},
    // clang-format on
});

}  // namespace

Builtins scalar_filters() { return kFilters; }

}  // namespace shardtune::text::jinja

#include "text/jinja/format.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "text/jinja/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace shardtune::text::jinja {
namespace {

std::string_view plain_pattern(const Text& pattern) {
  if (pattern.is_markup()) unsupported("formatting a string that is marked safe");
  return pattern.view();
}

// Removes the start of `text`, up to `end`, and returns it.
std::string_view cut(std::string_view& text, size_t end) {
  const std::string_view start = text.substr(0, end);
  text.remove_prefix(start.size());
  return start;
}

std::optional<int> cut_number(std::string_view& text) {
  const std::string_view digits = cut(text, text.find_first_not_of("0123456789"));
  if (digits.empty()) return std::nullopt;
  if (digits.size() > 3) unsupported("a number above 999 in a format");
  int number = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return number;
}

// Formats `value` by the conversion at the start of `pattern`, which follows a percent sign.
std::string convert(std::string_view& pattern, const Value& value) {
  const std::string flags(cut(pattern, pattern.find_first_not_of("-+ 0")));
  const int width = cut_number(pattern).value_or(0);
  int precision = -1;
  if (pattern.starts_with('.')) {
    pattern.remove_prefix(1);
    precision = cut_number(pattern).value_or(0);
  }
  const std::string type(cut(pattern, byte_offset(pattern, 1)));
  if (type == "s" || type == "r") {
    std::string text = type == "s" ? to_string(value) : repr(value);
    if (precision >= 0) text.resize(byte_offset(text, precision));
    const std::string padding = repeat(" ", width - count_characters(text));
    return flags.find('-') == std::string::npos ? padding + text : text + padding;
  }
  std::array<char, 2048> buffer{};
  if ((type == "d" || type == "i") && precision < 0) {
    const long long integer = value.is_float() ? truncate(value.as_float()) : value.as_integer();
    std::snprintf(buffer.data(), buffer.size(), ("%" + flags + "*lld").c_str(), width, integer);
  } else if ((type == "e" || type == "f" || type == "g") && std::isfinite(value.as_float())) {
    std::snprintf(buffer.data(), buffer.size(), ("%" + flags + "*.*" + type).c_str(), width, precision,
                  value.as_float());
  } else {
    unsupported("this use of the format %", type);
  }
  return buffer.data();
}

}  // namespace

std::string format_percent(const Text& pattern, const Value& values) {
  const Items items = values.is_list(ListKind::kTuple) ? values.list()->items : Items{values};
  size_t used = 0;
  std::string out;
  for (std::string_view rest = plain_pattern(pattern); out += cut(rest, rest.find('%')), !rest.empty();) {
    rest.remove_prefix(1);
    if (rest.starts_with('%')) {
      out += cut(rest, 1);
    } else if (rest.starts_with('(')) {
      const std::string_view name = cut(rest, rest.find(')')).substr(1);
      cut(rest, 1);
      const Value* value = values.as_dict().find_name(name);
      if (value == nullptr) fail("the format needs a value for '", name, "'");
      out += convert(rest, *value);
      used = items.size();
    } else {
      if (used == items.size()) fail("the format has more fields than there are values");
      out += convert(rest, items[used++]);
    }
    check_text_size(out.size());
  }
  if (used < items.size() && values.dict() == nullptr) fail("the format has fewer fields than there are values");
  return out;
}

std::string format_braces(const Text& pattern, Arguments& arguments) {
  const Items positional = arguments.take_all_positional();
  const Dict named{arguments.take_all_named()};
  size_t next = 0;
  std::string out;
  for (std::string_view rest = plain_pattern(pattern); out += cut(rest, rest.find_first_of("{}")), !rest.empty();) {
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out += cut(rest, 2).front();
      continue;
    }
    if (rest.starts_with('}') || rest.find('}') == std::string_view::npos) fail("the format has a lone brace");
    const std::string_view field = cut(rest, rest.find('}')).substr(1);
    rest.remove_prefix(1);
    if (field.find_first_of("{.[!:") != std::string_view::npos) unsupported("the format field {", field, "}");
    const Value* value = named.find_name(field);
    std::string_view letters = field;
    const std::optional<int> number = cut_number(letters);
    if (letters.empty()) {
      const size_t index = number ? static_cast<size_t>(*number) : next++;
      value = index < positional.size() ? &positional[index] : nullptr;
    }
    if (value == nullptr) fail("the format has no value for {", field, "}");
    print(out, *value);
  }
  return out;
}

}  // namespace shardtune::text::jinja

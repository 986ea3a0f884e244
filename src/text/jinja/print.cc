#include "text/jinja/print.h"

#include <array>
#include <charconv>
#include <cmath>

#include "text/jinja/error.h"
#include "text/jinja/strings.h"

namespace shardtune::text::jinja {
namespace {

// The shortest digits that read back, with an exponent only outside [1e-4, 1e16).
void append_float(std::string& out, double number) {
  if (std::isnan(number)) {
    out += "nan";
    return;
  }
  const bool plain = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e16);
  std::array<char, 40> buffer{};
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string_view digits(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number, format).ptr);
  out += digits;
  if (plain && digits.find('.') == std::string_view::npos) out += ".0";
}

void append_quoted(std::string& out, std::string_view text) {
  const bool only_apostrophes = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  const char quote = only_apostrophes ? '"' : '\'';
  out += quote;
  while (!text.empty()) {
    const Character character = first_character(text);
    const char32_t code = character.code;
    if (text.front() == quote || code == '\\') {
      out += {'\\', text.front()};
    } else if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (is_printable(code)) {
      out += text.substr(0, character.bytes);
    } else if (code <= 0xFF) {
      append_escape(out, "\\x", code, 2);
    } else {
      append_escape(out, code <= 0xFFFF ? "\\u" : "\\U", code, code <= 0xFFFF ? 4 : 8);
    }
    text.remove_prefix(character.bytes);
  }
  out += quote;
}

void append_repr(std::string& out, const Value& value);

void append_list(std::string& out, const Value& value) {
  const List& list = *value.list();
  const bool is_tuple = list.kind == ListKind::kTuple;
  const bool is_view = !value.is_indexed();
  if (is_view) out.append(value.type_name()).append("(");
  out += is_tuple ? '(' : '[';
  for (const Value& item : list.items) {
    if (&item != list.items.data()) out += ", ";
    append_repr(out, item);
  }
  out += !is_tuple ? "]" : list.items.size() == 1 ? ",)" : ")";
  if (is_view) out += ')';
}

void append_repr(std::string& out, const Value& value) {
  if (const Text* text = value.text()) {
    if (text->is_markup()) out += "Markup(";
    append_quoted(out, text->view());
    if (text->is_markup()) out += ')';
  } else if (value.is_undefined() || value.is_none()) {
    out += value.is_none() ? "None" : "Undefined";
  } else if (value.is_bool()) {
    out += value.truthy() ? "True" : "False";
  } else if (value.is_integer()) {
    out += std::to_string(value.as_integer());
  } else if (value.is_float()) {
    append_float(out, value.as_float());
  } else if (const Dict* dict = value.dict()) {
    out += '{';
    for (const auto& entry : dict->entries) {
      if (&entry != dict->entries.data()) out += ", ";
      append_repr(out, entry.first);
      out += ": ";
      append_repr(out, entry.second);
    }
    out += '}';
  } else if (value.object() != nullptr || value.is_list(ListKind::kGenerator) || value.is_list(ListKind::kRange)) {
    // Python prints most of these with their address in memory.
    unsupported("printing a ", value.type_name());
  } else {
    append_list(out, value);
  }
  check_text_size(out.size());
}

}  // namespace

void print(std::string& out, const Value& value) {
  if (const Text* text = value.text()) {
    check_text_size(out.size() + text->view().size());
    out += text->view();
  } else if (!value.is_undefined()) {
    append_repr(out, value);
  }
}

std::string to_string(const Value& value) {
  std::string out;
  print(out, value);
  return out;
}

Text to_text(const Value& value) { return value.text() != nullptr ? *value.text() : Text(to_string(value)); }

std::string repr(const Value& value) {
  std::string out;
  append_repr(out, value);
  return out;
}

void append_escape(std::string& out, std::string_view prefix, char32_t code, int digits) {
  out += prefix;
  for (int shift = 4 * (digits - 1); shift >= 0; shift -= 4) out += "0123456789abcdef"[(code >> shift) & 0xF];
}

}  // namespace shardtune::text::jinja

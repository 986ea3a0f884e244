#include "text/jinja/to_json.h"

#include <cmath>

#include "text/jinja/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace shardtune::text::jinja {
namespace {

std::string scalar_json(const Value& value) {
  if (value.is_none()) return "null";
  if (value.is_bool()) return value.truthy() ? "true" : "false";
  value.require_defined();
  if (!value.is_number()) fail("a ", value.type_name(), " cannot be written as JSON");
  const double number = value.as_float();
  if (std::isfinite(number)) return repr(value);
  return std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
}

struct JsonWriter {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator;
  std::string key_separator = ": ";
  std::string out;

  void write_string(std::string_view text) {
    constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
    constexpr std::string_view kEscapes = "\"\\bfnrt";
    out += '"';
    while (!text.empty()) {
      const Character character = ensure_ascii ? first_character(text) : Character{uint8_t(text.front()), 1};
      const char32_t code = character.code;
      if (code >= ' ' && code != '"' && code != '\\' && (!ensure_ascii || code <= '~')) {
        out += text.front();
      } else if (const size_t escape = kEscaped.find(text.front()); escape != std::string_view::npos) {
        out += {'\\', kEscapes[escape]};
      } else if (code <= 0xFFFF) {
        append_escape(out, "\\u", code, 4);
      } else {
        append_escape(out, "\\u", 0xD800 + ((code - 0x10000) >> 10), 4);
        append_escape(out, "\\u", 0xDC00 + (code & 0x3FF), 4);
      }
      text.remove_prefix(character.bytes);
    }
    out += '"';
  }

  void break_line(int depth) {
    if (indent) out.append("\n").append(repeat(*indent, depth));
  }

  template <typename Elements>
  void write_elements(const Elements& elements, std::string_view brackets, int depth) {
    out += brackets[0];
    for (const auto& element : elements) {
      if (&element != elements.data()) out += item_separator;
      break_line(depth + 1);
      write(element, depth + 1);
    }
    if (!elements.empty()) break_line(depth);
    out += brackets[1];
  }

  void write(const Entries::value_type& entry, int depth) {
    const auto& [key, value] = entry;
    write_string(key.text() != nullptr ? key.text()->view() : std::string_view(scalar_json(key)));
    out += key_separator;
    write(value, depth);
  }

  void write(const Value& value, int depth) {
    if (const Text* text = value.text()) {
      write_string(text->view());
    } else if (value.is_list(ListKind::kList) || value.is_list(ListKind::kTuple)) {
      write_elements(value.list()->items, "[]", depth);
    } else if (value.dict() != nullptr && sort_keys) {
      Entries entries = value.dict()->entries;
      sort_by_key(entries, false);
      write_elements(entries, "{}", depth);
    } else if (value.dict() != nullptr) {
      write_elements(value.dict()->entries, "{}", depth);
    } else {
      out += scalar_json(value);
    }
    check_text_size(out.size());
  }
};

}  // namespace

Value to_json(const Value& value, Arguments& arguments) {
  JsonWriter writer;
  writer.ensure_ascii = arguments.take("ensure_ascii", false).truthy();
  if (const Value indent = arguments.take("indent", nullptr); !indent.is_none()) {
    writer.indent = indent.text() != nullptr ? to_string(indent) : repeat(" ", indent.as_integer());
  }
  writer.item_separator = writer.indent ? "," : ", ";
  if (const Value separators = arguments.take("separators", nullptr); !separators.is_none()) {
    const Items both = items_of(separators);
    if (both.size() != 2) fail("tojson takes two separators: between items, and after a key");
    writer.item_separator = both[0].as_text().view();
    writer.key_separator = both[1].as_text().view();
  }
  writer.sort_keys = arguments.take("sort_keys", false).truthy();
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace shardtune::text::jinja

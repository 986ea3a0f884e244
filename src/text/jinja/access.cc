#include "text/jinja/access.h"

#include <algorithm>

#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/strings.h"

namespace shardtune::text::jinja {
namespace {

// The positions that a slice picks from a sequence of `length`.
struct Slice {
  Slice(int64_t length, const Value& from, const Value& to, const Value& stride)
      : step(stride.is_none() ? 1 : std::clamp(stride.as_integer(), -length - 1, length + 1)) {
    if (step == 0) fail("the step of a slice must not be zero");
    const int64_t lowest = step > 0 ? 0 : -1;
    const int64_t highest = length + lowest;
    const auto bound = [&](const Value& given, int64_t fallback) {
      if (given.is_none()) return fallback;
      const int64_t index = given.as_integer();
      return std::clamp(index < 0 ? index + length : index, lowest, highest);
    };
    start = bound(from, step > 0 ? lowest : highest);
    stop = bound(to, step > 0 ? highest : lowest);
  }

  bool includes(int64_t index) const { return step > 0 ? index < stop : index > stop; }

  int64_t step;
  int64_t start = 0;
  int64_t stop = 0;
};

Text substring(const Text& text, int64_t start, int64_t count) {
  const std::string_view rest = text.view().substr(byte_offset(text.view(), start));
  return text.part(rest.substr(0, byte_offset(rest, count)));
}

Text slice_text(const Text& text, const Slice& slice) {
  if (slice.step == 1) return substring(text, slice.start, slice.stop - slice.start);
  const std::vector<std::string_view> characters = split_characters(text.view());
  std::string picked;
  for (int64_t i = slice.start; slice.includes(i); i += slice.step) picked += characters[i];
  return Text(std::move(picked), text.is_markup());
}

}  // namespace

Value get_attribute(const Value& owner, const Text& name) {
  owner.require_defined();
  Object* object = owner.object();
  if (std::optional<Value> found = object != nullptr ? object->attribute(name.view()) : find_method(owner, name)) {
    return *std::move(found);
  }
  const Value* entry = owner.dict() != nullptr ? owner.dict()->find_name(name.view()) : nullptr;
  return entry != nullptr ? *entry : Undefined{name};
}

Value get_item(const Value& owner, const Value& key) {
  owner.require_defined();
  if (owner.dict() != nullptr && key.dict() == nullptr && !key.is_list(ListKind::kList)) {
    if (const Value* entry = owner.dict()->find(key)) return *entry;
  }
  if (key.text() != nullptr) return get_attribute(owner, *key.text());
  if (!key.is_integer()) return {};
  if (owner.is_indexed() || owner.text() != nullptr) {
    const int64_t length = owner.length().value_or(0);
    const int64_t index = key.as_integer() + (key.as_integer() < 0 ? length : 0);
    if (index >= 0 && index < length) {
      return owner.is_indexed() ? owner.list()->items[index] : substring(*owner.text(), index, 1);
    }
  }
  return Undefined{Text("item " + std::to_string(key.as_integer()))};
}

Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  owner.require_defined();
  if (!owner.is_indexed() && owner.text() == nullptr) fail("cannot slice ", owner.type_name());
  const Slice slice(owner.length().value_or(0), start, stop, step);
  if (const Text* text = owner.text()) return slice_text(*text, slice);
  Items picked;
  for (int64_t i = slice.start; slice.includes(i); i += slice.step) picked.push_back(owner.list()->items[i]);
  return Value(std::move(picked), owner.list()->kind);
}

}  // namespace shardtune::text::jinja

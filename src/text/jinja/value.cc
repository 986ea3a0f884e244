#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "text/jinja/budget.h"
#include "text/jinja/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace shardtune::text::jinja {
namespace {

void require_hashable(const Value& key) {
  if (key.dict() != nullptr || key.is_list(ListKind::kList)) fail("a ", key.type_name(), " cannot be a dict's key");
}

}  // namespace

Text::Text(std::string owned, bool markup)
    : owner_(std::make_shared<const std::string>(std::move(owned))), view_(*owner_), markup_(markup) {
  check_text_size(view_.size());
  spend_bytes(view_.size());
}

Text Text::borrow(std::string_view text) { return Text().part(text); }

Text Text::part(std::string_view inside) const {
  Text result = *this;
  result.view_ = inside;
  return result;
}

void Extent::include(const Value& child) {
  Extent inner;
  if (const List* list = child.list()) inner = list->extent;
  if (const Dict* dict = child.dict()) inner = dict->extent;
  if (const Object* object = child.object()) inner = object->extent();
  spend_bytes(sizeof(Value));
  depth = std::max(depth, inner.depth + 1);
  size += inner.size;
  if (depth > kMaxNesting) fail("lists and dicts nest too deeply");
  check_item_count(size);
}

Value::Value(Items items, ListKind kind) {
  Extent extent;
  for (const Value& item : items) extent.include(item);
  data_ = std::make_shared<const List>(List{std::move(items), kind, extent});
}

Value::Value(Entries entries) {
  Extent extent;
  for (const auto& [key, value] : entries) {
    extent.include(key);
    extent.include(value);
  }
  data_ = std::make_shared<const Dict>(Dict{std::move(entries), extent});
}

Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

bool Value::is_list(ListKind kind) const { return list() != nullptr && list()->kind == kind; }

bool Value::is_indexed() const {
  return is_list(ListKind::kList) || is_list(ListKind::kTuple) || is_list(ListKind::kRange);
}

int64_t Value::as_integer() const {
  if (!is_integer()) fail_type("an integer");
  return is_bool() ? static_cast<int64_t>(std::get<bool>(data_)) : std::get<int64_t>(data_);
}

double Value::as_float() const {
  if (!is_number()) fail_type("a number");
  return is_float() ? std::get<double>(data_) : static_cast<double>(as_integer());
}

const Text& Value::as_text() const {
  if (text() == nullptr) fail_type("a string");
  return *text();
}

const Dict& Value::as_dict() const {
  if (dict() == nullptr) fail_type("a dict");
  return *dict();
}

std::optional<std::string_view> Value::as_text_or_none() const {
  if (is_none()) return std::nullopt;
  return as_text().view();
}

void Value::require_defined() const {
  const auto* undefined = std::get_if<Undefined>(&data_);
  if (undefined == nullptr) return;
  const std::string_view name = undefined->name.view();
  if (undefined->forbidden) fail("'", name, "' is not allowed: a chat template may not change a list or dict");
  if (name.empty()) fail("a value is undefined");
  fail("'", name, "' is undefined");
}

void Value::fail_type(std::string_view expected) const {
  require_defined();
  fail("expected ", expected, " but found ", type_name());
}

bool Value::truthy() const {
  if (is_number()) return as_float() != 0;
  if (const Text* string = text()) return !string->view().empty();
  return !is_none() && length() != 0;
}

std::optional<int64_t> Value::length() const {
  if (is_undefined()) return 0;
  if (const Text* string = text()) return count_characters(string->view());
  if (dict() != nullptr) return std::ssize(dict()->entries);
  if (list() != nullptr && list()->kind != ListKind::kGenerator) return std::ssize(list()->items);
  return std::nullopt;
}

std::string_view Value::type_name() const {
  constexpr std::array kTypes = {"undefined", "None", "bool", "int", "float", "str", "list", "dict"};
  constexpr std::array kListTypes = {"list", "tuple", "range", "dict_keys", "dict_values", "dict_items", "generator"};
  if (object() != nullptr) return object()->type_name();
  return list() != nullptr ? kListTypes[static_cast<size_t>(list()->kind)] : kTypes[data_.index()];
}

const Value* Dict::find(const Value& key) const {
  require_hashable(key);
  for (const auto& [candidate, value] : entries) {
    if (equal(candidate, key)) return &value;
  }
  return nullptr;
}

const Value* Dict::find_name(std::string_view name) const {
  spend_bytes(entries.size());
  for (const auto& [key, value] : entries) {
    if (key.text() != nullptr && key.text()->view() == name) return &value;
  }
  return nullptr;
}

void set_entry(Entries& entries, Value key, Value value) {
  require_hashable(key);
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  if (found == entries.end()) {
    entries.emplace_back(std::move(key), std::move(value));
  } else {
    found->second = std::move(value);
  }
}

Value Object::call(Arguments& /*arguments*/) { fail("a ", type_name(), " cannot be called"); }

Iterator::Iterator(const Value& iterable) : list_(iterable) {
  if (iterable.list() != nullptr) return;
  if (!is_iterable(iterable)) fail("cannot loop over ", iterable.type_name());
  if (const Dict* dict = iterable.dict()) {
    list_ = dict_view(*dict, ListKind::kKeys);
    return;
  }
  Items characters;
  if (const Text* text = iterable.text()) {
    for (const std::string_view character : split_characters(text->view())) {
      characters.emplace_back(std::string(character));
    }
  }
  list_ = Value(std::move(characters));
}

const Value* Iterator::next() {
  spend_items(1);
  const List& list = *list_.list();
  size_t& position = list.kind == ListKind::kGenerator ? list.consumed : position_;
  return position < list.items.size() ? &list.items[position++] : nullptr;
}

bool is_iterable(const Value& value) {
  return value.list() != nullptr || value.dict() != nullptr || value.text() != nullptr || value.is_undefined();
}

Items items_of(const Value& iterable) {
  Items items;
  Iterator iterator(iterable);
  while (const Value* item = iterator.next()) items.push_back(*item);
  return items;
}

Value dict_view(const Dict& dict, ListKind kind) {
  Items items;
  items.reserve(dict.entries.size());
  for (const auto& [key, value] : dict.entries) {
    items.push_back(kind == ListKind::kKeys     ? key
                    : kind == ListKind::kValues ? value
                                                : Value(Items{key, value}, ListKind::kTuple));
  }
  return Value(std::move(items), kind);
}

}  // namespace shardtune::text::jinja

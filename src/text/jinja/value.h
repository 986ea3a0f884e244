#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace shardtune::text::jinja {

class Arguments;
class Object;
class Value;
struct Dict;
struct List;

// An immutable string. It borrows from the template and the messages, which outlive a render, and shares its
// storage with its parts, so passing a message through a template copies it only into the output.
class Text {
 public:
  Text() = default;
  explicit Text(std::string owned, bool markup = false);
  static Text borrow(std::string_view text);

  std::string_view view() const { return view_; }
  Text part(std::string_view inside) const;

  // Set by the `safe` and `escape` filters. Even with no autoescaping, `+` escapes what is added to such a string.
  bool is_markup() const { return markup_; }

 private:
  std::shared_ptr<const std::string> owner_;
  std::string_view view_;
  bool markup_ = false;
};

// A missing variable, attribute or item. It prints as nothing, is false and is empty; any other use is an error.
struct Undefined {
  Text name;
  bool forbidden = false;  // It exists in Python, but would change its object.
};

// Python's sequence types differ in how they print and in what they allow.
enum class ListKind { kList, kTuple, kRange, kKeys, kValues, kItems, kGenerator };

using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

// How deep a value nests and how many values it holds. Bounding both keeps every walk over a value finite and shallow.
struct Extent {
  int depth = 0;
  size_t size = 1;

  void include(const Value& child);
};

// A Python value. Copies are cheap and share their contents.
class Value {
 public:
  Value() = default;  // Undefined.
  Value(Undefined undefined) : data_(std::move(undefined)) {}
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool flag) : data_(flag) {}
  Value(int64_t integer) : data_(integer) {}
  Value(double real) : data_(real) {}
  Value(Text text) : data_(std::move(text)) {}
  Value(std::string text) : data_(Text(std::move(text))) {}
  Value(const char*) = delete;
  Value(std::shared_ptr<Object> object) : data_(std::move(object)) {}
  explicit Value(Items items, ListKind kind = ListKind::kList);
  explicit Value(Entries entries);  // The keys are distinct.

  // Out of line: inlined at every use, the variant's branches make the interpreter far slower to compile.
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  bool is_undefined() const { return std::holds_alternative<Undefined>(data_); }
  bool is_none() const { return std::holds_alternative<std::nullptr_t>(data_); }
  bool is_bool() const { return std::holds_alternative<bool>(data_); }
  bool is_float() const { return std::holds_alternative<double>(data_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(data_) || is_bool(); }  // As in Python.
  bool is_number() const { return is_integer() || is_float(); }
  bool is_list(ListKind kind) const;
  bool is_indexed() const;  // A list, tuple or range.

  // Null if the value is of another type.
  const Text* text() const { return std::get_if<Text>(&data_); }
  const List* list() const { return pointer<const List>(); }
  const Dict* dict() const { return pointer<const Dict>(); }
  Object* object() const { return pointer<Object>(); }

  // These fail if the value is of another type.
  int64_t as_integer() const;
  double as_float() const;
  const Text& as_text() const;
  const Dict& as_dict() const;
  std::optional<std::string_view> as_text_or_none() const;
  void require_defined() const;

  bool truthy() const;
  std::optional<int64_t> length() const;
  std::string_view type_name() const;

 private:
  template <typename T>
  T* pointer() const {
    const auto* shared = std::get_if<std::shared_ptr<T>>(&data_);
    return shared == nullptr ? nullptr : shared->get();
  }
  [[noreturn]] void fail_type(std::string_view expected) const;

  std::variant<Undefined, std::nullptr_t, bool, int64_t, double, Text, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>, std::shared_ptr<Object>>
      data_;
};

struct List {
  Items items;
  ListKind kind = ListKind::kList;
  Extent extent;
  mutable size_t consumed = 0;  // A generator yields each item once, whoever asks.
};

struct Dict {
  Entries entries;  // In insertion order. Chat messages have too few keys to gain from hashing.
  Extent extent;

  const Value* find(const Value& key) const;
  const Value* find_name(std::string_view name) const;
};

// Adds the entry, or replaces the value of an equal key.
void set_entry(Entries& entries, Value key, Value value);

// A function, macro, namespace or loop.
class Object {
 public:
  virtual ~Object() = default;

  virtual std::string_view type_name() const = 0;
  virtual std::optional<Value> attribute(std::string_view /*name*/) { return std::nullopt; }
  virtual bool is_callable() const { return false; }
  virtual Value call(Arguments& arguments);
  virtual Extent extent() const { return {}; }
};

// Walks a list, a dict's keys or a string's characters.
class Iterator {
 public:
  explicit Iterator(const Value& iterable);

  // Null at the end. The item lives as long as the iterator.
  const Value* next();

 private:
  Value list_;
  size_t position_ = 0;
};

bool is_iterable(const Value& value);
Items items_of(const Value& iterable);

// `dict.keys()`, `.values()` or `.items()`, or the last as a generator.
Value dict_view(const Dict& dict, ListKind kind);

}  // namespace shardtune::text::jinja

#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "recipe/assignment.h"
#include "recipe/foreign/report.h"
#include "recipe/foreign/settings.h"

// The words in which converters are written. Reading a value does not account for it: one that is given no fate is
// refused at the end, so none can be dropped in silence.
namespace shardtune::recipe::foreign {

using Texts = std::vector<std::string>;
using Words = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// A foreign key, given or not, and what becomes of it. The readers throw InputError for a value of another type.
class Value {
 public:
  Value(Entry entry, bool is_given) : entry_(std::move(entry)), is_given_(is_given) {}

  const Entry& entry() const { return entry_; }
  bool is_given() const { return is_given_; }
  bool is_set() const;  // Not null, None or empty.
  bool is(std::string_view word) const { return entry_.text() == word; }
  bool is_among(std::string_view words) const;  // With spaces between them. A last * stands for any end.
  bool is_off() const;                          // Not set, false or 0.

  Value& or_else(std::string text);  // For tools to which null means their default.

  std::string text() const;  // Empty if it is not set.
  Texts texts() const;       // Likewise. A scalar is a list of one.
  bool flag() const;         // False if it is not set.
  double number() const;
  int64_t count() const;  // At least 1.

  // Honours it as a native key: with its own value if that is set, or with another.
  Value& to(const std::string& key);
  Value& to(const std::string& key, std::string_view text);
  Value& to(const std::string& key, Texts items);
  // Refuses any word but these.
  Value& to(const std::string& key, Words words);

  Texts assigned(std::string_view key) const;  // What it gives that native key, if anything.

  Value& honoured(const std::string& how) { return meets(Fate::kHonoured, how); }
  Value& no_effect(const std::string& why) { return meets(Fate::kNoEffect, why); }
  Value& differs(const std::string& how) { return meets(Fate::kDiffers, how); }
  // Giving the native key `unless` lifts the refusal.
  Value& refuse(const std::string& why_and_fix, const std::string& unless = "");
  // Giving the native `key`, which says the same thing another way, overrides it.
  Value& yields_to(const std::string& key);
  // Honours it inside an item of the native list `key`, which overrides it unless it does more.
  Value& part_of(const std::string& key, const std::string& how);
  // It has no effect if it is off, and is refused otherwise.
  Value& only_off(const std::string& why_and_fix);

 private:
  friend class Translation;
  using Winners = std::map<const Key*, const Assignment*>;

  Finding finding(const Winners& winners) const;
  Value& meets(Fate fate, const std::string& note);
  Value& assign(const std::string& key, Texts texts, bool is_list);
  [[noreturn]] void mistyped(std::string_view expected) const;

  Entry entry_;
  bool is_given_;
  std::optional<Fate> fate_;
  std::string note_;
  std::vector<Assignment> assignments_;
  const Key* unless_ = nullptr;
  bool has_yielded_ = false;
  int64_t turn_ = 0;  // When a converter first asked for it.
};

class Translation {
 public:
  explicit Translation(Settings settings);

  // The key at `path`, with the other tool's default if it is not given.
  Value& operator()(const std::string& path, const std::optional<std::string>& fallback = {});

  // Those that are given at or under `path`, in the order in which they were; and those of them that have no fate yet.
  std::vector<Value*> all(const std::string& path);
  std::vector<Value*> rest(const std::string& path);
  // The same for several paths in `section`, with spaces between them. A last * stands for any end.
  std::vector<Value*> rest_among(std::string_view paths, const std::string& section = "");

  // For each path with all that is under it, unless it has a fate.
  void no_effect(std::initializer_list<std::string_view> paths, const std::string& why);
  void no_effect(const std::string& section, std::initializer_list<std::string_view> names, const std::string& why);

  // For a key that the other tool would ignore too.
  void unknown(Value& value, std::string_view tool);

  // Joins what the keys came to with the `native` assignments. Overrides win over files, and then native keys over
  // foreign ones. Throws InputError with every refusal.
  std::pair<std::vector<Assignment>, std::vector<Finding>> finish(const std::vector<Assignment>& native);

 private:
  std::string suggestion_for(const std::string& path);
  std::vector<const Key*> settle_the_rest();
  Value::Winners winners(const std::vector<Assignment>& native) const;

  std::map<std::string, Value> values_;
  Texts known_;  // The paths that a converter asked for.
  size_t suggestions_ = 0;
};

}  // namespace shardtune::recipe::foreign

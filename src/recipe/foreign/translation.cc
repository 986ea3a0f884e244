#include "recipe/foreign/translation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/spelling.h"
#include "recipe/mix_entry.h"
#include "recipe/setting.h"

namespace shardtune::recipe::foreign {
namespace {

constexpr size_t kLongestShown = 200;
constexpr size_t kMostRefusalsShown = 20;

std::string shortened(std::string text) {
  if (text.size() <= kLongestShown) return text;
  size_t end = kLongestShown;
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;  // Not inside a character.
  return text.substr(0, end) + "...";
}

std::string text_of(const Assignment& assignment) {
  const Entry value{.texts = assignment.texts, .is_list = assignment.is_list};
  const bool is_mix = std::ranges::any_of(value.texts, is_mix_entry);
  return fmt::format("{}={}", assignment.key->name,
                     shortened(is_mix ? fmt::format("[{}]", fmt::join(value.texts, ", ")) : value.text()));
}

const Key& native_key(const std::string& name) {
  const Key* key = find_key(name);
  expect(key != nullptr, "a converter names a native key, unlike " + name);
  return *key;
}

Texts words_in(std::string_view text) {
  Texts words;
  for (const auto word : std::views::split(text, ' ')) words.emplace_back(word.begin(), word.end());
  return words;
}

bool matches(std::string_view text, std::string_view word) {
  return word.ends_with('*') ? text.starts_with(word.substr(0, word.size() - 1)) : text == word;
}

// Reports end up in logs and in recipes that are passed on.
bool is_secret(const Entry& entry) {
  const std::string& path = entry.path;
  if (path.ends_with("tracking_uri") && entry.text().find_first_of("@?") != std::string::npos) return true;
  return std::ranges::any_of(words_in("hub_token .token api_key _secret webhook_url"),
                             [&](const std::string& end) { return path.ends_with(end); });
}

}  // namespace

bool Value::is_among(std::string_view words) const {
  return std::ranges::any_of(words_in(words), [&](const std::string& word) { return matches(entry_.text(), word); });
}

bool Value::is_off() const {
  return !is_set() || read_boolean(entry_.text()) == false || number_within(entry_.text(), {}) == 0;
}

Value& Value::or_else(std::string text) {
  if (is_set()) return *this;
  entry_.texts = {std::move(text)};
  entry_.is_list = false;
  return *this;
}

bool Value::is_set() const { return !entry_.texts.empty() && !is("") && !is("None"); }

std::string Value::text() const {
  if (!is_set()) return "";
  if (entry_.texts.size() > 1) mistyped("one value");
  return entry_.texts.front();
}

Texts Value::texts() const { return is_set() ? entry_.texts : Texts(); }

bool Value::flag() const {
  if (!is_set() || is("0") || is("1")) return is("1");
  const std::optional<bool> flag = read_boolean(entry_.text());
  if (!flag) mistyped("true or false");
  return *flag;
}

double Value::number() const {
  const std::optional<double> number = number_within(entry_.text(), {.lowest = -Limits().highest});
  if (!number) mistyped("a number");
  return *number;
}

int64_t Value::count() const {
  // The product of three then fits 64 bits.
  const std::optional<int64_t> count = integer_within(entry_.text(), {.lowest = 1, .highest = 1e6});
  if (!count) mistyped("a whole number from 1 to 1000000");
  return *count;
}

void Value::mistyped(std::string_view expected) const {
  if (!is_given_ && !is_set()) throw InputError("the recipe lacks {}; give it {}", entry_.path, expected);
  throw InputError("{}: {} is '{}', but must be {}", entry_.place, entry_.path, shortened(entry_.text()), expected);
}

Value& Value::to(const std::string& key) {
  return is_set() ? assign(key, entry_.texts, entry_.is_list) : no_effect("it is not set");
}

Value& Value::to(const std::string& key, std::string_view text) { return assign(key, {std::string(text)}, false); }

Value& Value::to(const std::string& key, Texts items) {
  const bool is_list = items.size() != 1;
  return items.empty() ? no_effect("it is not set") : assign(key, std::move(items), is_list);
}

Value& Value::to(const std::string& key, Words words) {
  Texts accepted;
  for (const auto& [word, native] : words) {
    if (is(word)) return to(key, native);
    accepted.emplace_back(word);
  }
  return refuse(fmt::format("it is not offered; choose from {}", fmt::join(accepted, ", ")), key);
}

Value& Value::assign(const std::string& key, Texts texts, bool is_list) {
  std::erase_if(assignments_, [&](const Assignment& earlier) { return earlier.key->name == key; });
  assignments_.push_back({.key = &native_key(key),
                          .place = fmt::format("{} ({})", entry_.place, entry_.path),
                          .texts = std::move(texts),
                          .is_list = is_list,
                          .is_override = entry_.is_override});
  return meets(Fate::kHonoured, "");
}

Texts Value::assigned(std::string_view key) const {
  const auto found = std::ranges::find_if(assignments_, [&](const Assignment& one) { return one.key->name == key; });
  return found == assignments_.end() ? Texts() : found->texts;
}

Value& Value::refuse(const std::string& why_and_fix, const std::string& unless) {
  if (!unless.empty()) yields_to(unless);
  return meets(Fate::kRefused, why_and_fix);
}

Value& Value::yields_to(const std::string& key) {
  unless_ = &native_key(key);
  return *this;
}

Value& Value::part_of(const std::string& key, const std::string& how) {
  if (assignments_.empty() && fate_ != Fate::kRefused) yields_to(key);
  return honoured(how);
}

Value& Value::only_off(const std::string& why_and_fix) {
  return is_off() ? no_effect("it is off") : refuse(why_and_fix);
}

Value& Value::meets(Fate fate, const std::string& note) {
  if (fate_ > fate) return *this;
  if (fate_ != fate) note_.clear();
  if (fate_ == fate && note_.find(note) != std::string::npos) return *this;
  note_ += note_.empty() || note.empty() ? note : fate == Fate::kDiffers ? "; " + note : "";
  fate_ = fate;
  return *this;
}

Translation::Translation(Settings settings) {
  for (const Entry* entry : settings.under("")) values_.emplace(entry->path, Value(*entry, /*is_given=*/true));
}

Value& Translation::operator()(const std::string& path, const std::optional<std::string>& fallback) {
  const Entry absent{.path = path,
                     .place = "the default",
                     .texts = fallback ? Texts{*fallback} : Texts(),
                     .order = std::numeric_limits<int32_t>::max() + std::ssize(known_)};
  Value& value = values_.try_emplace(path, absent, /*is_given=*/false).first->second;
  if (value.turn_ == 0) {
    known_.push_back(path);
    value.turn_ = std::ssize(known_);
  }
  return value;
}

std::vector<Value*> Translation::all(const std::string& path) {
  std::vector<Value*> found;
  for (auto at = values_.lower_bound(path); at != values_.end() && at->first.starts_with(path); ++at) {
    const bool is_inside = path.empty() || at->first == path || at->first[path.size()] == '.';
    if (is_inside && at->second.is_given()) found.push_back(&at->second);
  }
  std::ranges::stable_sort(found, {}, [](const Value* value) { return value->entry_.order; });
  return found;
}

std::vector<Value*> Translation::rest(const std::string& path) {
  std::vector<Value*> found = all(path);
  std::erase_if(found, [](const Value* value) { return value->fate_.has_value(); });
  return found;
}

std::vector<Value*> Translation::rest_among(std::string_view paths, const std::string& section) {
  Texts words = words_in(paths);
  for (std::string& word : words) {
    if (!section.empty()) word.insert(0, section + ".");
    if (!word.ends_with('*')) known_.push_back(word);
  }
  std::vector<Value*> found = rest(section);
  std::erase_if(found, [&](const Value* value) {
    const std::string& path = value->entry_.path;
    return std::ranges::none_of(
        words, [&](const std::string& word) { return matches(path, word) || path.starts_with(word + "."); });
  });
  for (Value* value : found) (*this)(value->entry_.path);  // It is their turn.
  return found;
}

void Translation::no_effect(std::initializer_list<std::string_view> paths, const std::string& why) {
  no_effect("", paths, why);
}

void Translation::no_effect(const std::string& section, std::initializer_list<std::string_view> names,
                            const std::string& why) {
  for (const std::string_view name : names) {
    const std::string& path = known_.emplace_back(fmt::format("{}{}{}", section, section.empty() ? "" : ".", name));
    for (Value* value : rest(path)) value->no_effect(why);
  }
}

std::string Translation::suggestion_for(const std::string& path) {
  if (++suggestions_ > kMostRefusalsShown) return "";  // Each takes milliseconds.
  Texts names = known_;
  std::erase(names, path);
  const Key* const native = likely_key(path);
  const std::string native_name = native != nullptr ? native->name : "";
  const bool is_other_name =
      native != nullptr && (std::ranges::count(native->known_as, path) > 0 || native->leaf() == path);
  const std::string meant = is_other_name ? native_name : near_word(path, names).value_or(native_name);
  return meant.empty() ? "" : "; the nearest valid key is " + meant;
}

void Translation::unknown(Value& value, std::string_view tool) {
  value.meets(Fate::kUnknown, fmt::format("{} would ignore it too{}", tool, suggestion_for(value.entry_.path)));
}

// Native keys may stand in a foreign file. Returns those.
std::vector<const Key*> Translation::settle_the_rest() {
  std::vector<const Key*> native;
  for (Value* value : rest("")) {
    const std::string& path = value->entry_.path;
    if (find_key(path) != nullptr && !value->entry_.texts.empty()) {
      value->turn_ = std::ssize(known_) + 1;
      value->assign(path, value->entry_.texts, value->entry_.is_list);
      native.push_back(find_key(path));
    } else if (value->entry_.is_referred_to) {
      value->honoured("through the references to it");
    } else {
      value->refuse("it is unknown" + suggestion_for(path));
    }
  }
  return native;
}

// In rising precedence: defaults, files, overrides. Among equals, the key that a converter turned to later wins.
Value::Winners Translation::winners(const std::vector<Assignment>& native) const {
  std::vector<const Value*> values;
  values.reserve(values_.size());
  for (const auto& [path, value] : values_) values.push_back(&value);
  std::ranges::stable_sort(values, {}, &Value::turn_);
  Value::Winners winners;
  for (const int level : {0, 1, 2}) {
    for (const Value* value : values) {
      if (level != (value->entry_.is_override ? 2 : value->is_given_ ? 1 : 0)) continue;
      for (const Assignment& assignment : value->assignments_) winners[assignment.key] = &assignment;
    }
    for (const Assignment& assignment : native) {
      if (level == (assignment.is_override ? 2 : 1)) winners[assignment.key] = &assignment;
    }
  }
  return winners;
}

std::pair<std::vector<Assignment>, std::vector<Finding>> Translation::finish(const std::vector<Assignment>& native) {
  std::vector<const Key*> given = settle_the_rest();
  std::ranges::transform(native, std::back_inserter(given), &Assignment::key);
  for (auto& [path, value] : values_) {
    value.has_yielded_ = value.unless_ != nullptr && std::ranges::count(given, value.unless_) > 0;
    if (value.has_yielded_ && value.fate_ != Fate::kRefused) value.assignments_.clear();
  }
  const Value::Winners winning = winners(native);
  // A native value is checked even if it loses.
  std::vector<Assignment> assignments = native;
  for (const auto& [key, winner] : winning) assignments.push_back(*winner);

  std::vector<const Value*> values;
  for (const auto& [path, value] : values_) {
    if (value.is_given_ || value.fate_ >= Fate::kDiffers) values.push_back(&value);
  }
  std::ranges::stable_sort(values, {}, [](const Value* value) { return value->entry_.order; });
  std::vector<Finding> findings;
  Texts refusals;
  for (const Value* value : values) {
    Finding finding = value->finding(winning);
    if (finding.fate == Fate::kRefused && refusals.size() < kMostRefusalsShown) {
      refusals.push_back(
          fmt::format("{}: {}={} is refused: {}", finding.place, finding.key, finding.value, finding.note));
    }
    findings.push_back(std::move(finding));
  }
  if (!refusals.empty()) throw InputError("{}", fmt::join(refusals, "\n"));
  return {std::move(assignments), std::move(findings)};
}

Finding Value::finding(const Winners& winners) const {
  Finding finding{entry_.path, shortened(entry_.text()), entry_.place, fate_.value_or(Fate::kRefused), note_};
  if (is_set() && is_secret(entry_)) finding.value = "(hidden)";
  Texts kept;
  Texts replaced;
  for (const Assignment& own : assignments_) {
    const Assignment& winner = *winners.at(own.key);
    (winner.texts == own.texts ? kept : replaced).push_back(text_of(winner));
  }
  if (fate_ == Fate::kRefused && !has_yielded_) return finding;
  if (has_yielded_) {
    kept.clear();
    replaced = {text_of(*winners.at(unless_))};
  }
  if (kept.empty() && !replaced.empty()) {
    finding.fate = Fate::kOverridden;
    finding.note = fmt::format("by {}", fmt::join(replaced, " "));
  } else if (fate_ == Fate::kHonoured && !kept.empty()) {
    finding.note = fmt::format("{}{}{}", fmt::join(kept, " "), note_.empty() ? "" : ", ", note_);
  }
  return finding;
}

}  // namespace shardtune::recipe::foreign

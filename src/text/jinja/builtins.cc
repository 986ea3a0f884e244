#include "text/jinja/builtins.h"

#include <algorithm>
#include <ctime>

#include "text/jinja/budget.h"
#include "text/jinja/error.h"
#include "text/jinja/print.h"

namespace shardtune::text::jinja {
namespace {

class Function : public Object {
 public:
  Function(std::string_view name, std::function<Value(Arguments&)> body, Extent captured)
      : name_(name), body_(std::move(body)), captured_(captured) {}

  std::string_view type_name() const override { return "function"; }
  bool is_callable() const override { return true; }
  Extent extent() const override { return captured_; }

  Value call(Arguments& arguments) override {
    Value result = body_(arguments);
    arguments.finish(name_);
    return result;
  }

 private:
  std::string_view name_;
  std::function<Value(Arguments&)> body_;
  Extent captured_;
};

Value range(Arguments& arguments) {
  constexpr size_t kSandboxLimit = 100'000;
  int64_t start = 0;
  int64_t stop = arguments.take("stop").as_integer();
  if (arguments.has_positional()) start = std::exchange(stop, arguments.take("stop").as_integer());
  const int64_t step = arguments.take("step", int64_t{1}).as_integer();
  if (step == 0) fail("the step of a range must not be zero");
  Items items;
  for (int64_t at = start; step > 0 ? at < stop : at > stop;) {
    if (items.size() == kSandboxLimit) fail("a range may have at most 100,000 items");
    items.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return Value(std::move(items), ListKind::kRange);
}

Value raise_exception(Arguments& arguments) { fail(to_string(arguments.take("message"))); }

Value strftime(const std::tm& moment, Arguments& arguments) {
  const std::string format = to_string(arguments.take("format").as_text());
  if (format.find('\0') != std::string::npos) unsupported("strftime_now with a NUL character");
  std::string pattern;
  for (size_t i = 0; i < format.size(); ++i) {
    const std::string directive = format.substr(i, format[i] == '%' ? 2 : 1);
    if (directive == "%f" || directive == "%:") unsupported("strftime_now with ", directive);
    // Python's local time carries no zone.
    if (directive != "%z" && directive != "%Z") pattern += directive;
    i += directive.size() - 1;
  }
  constexpr size_t kMostBytesPerByte = 16;  // %c gives 24 bytes for 2.
  std::string out((pattern.size() * kMostBytesPerByte) + 256, '\0');
  out.resize(std::strftime(out.data(), out.size(), pattern.c_str(), &moment));
  return out;
}

}  // namespace

Value Builtin::operator()(const Value& self, Arguments arguments) const {
  if (function == nullptr) unsupported("'", name, "'");
  if (self.text() != nullptr) spend_bytes(self.text()->view().size());
  Value result = function(self, arguments);
  arguments.finish(name);
  return result;
}

const Builtin* find_builtin(Builtins table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

const Builtin* find_filter(std::string_view name) {
  const Builtin* filter = find_builtin(scalar_filters(), name);
  return filter != nullptr ? filter : find_builtin(sequence_filters(), name);
}

const Builtin& filter_named(std::string_view name) {
  const Builtin* filter = find_filter(name);
  if (filter == nullptr) fail("there is no filter named '", name, "'");
  return *filter;
}

const Builtin& test_named(std::string_view name) {
  const Builtin* test = find_builtin(tests(), name);
  if (test == nullptr) fail("there is no test named '", name, "'");
  return *test;
}

std::optional<Value> find_global(std::string_view name) {
  if (name == "range") return make_function(name, range);
  if (name == "raise_exception") return make_function(name, raise_exception);
  if (name == "strftime_now") return strftime_at(local_time());
  if (name == "dict") return make_function(name, [](Arguments& arguments) { return Value(entries_from(arguments)); });
  if (name == "cycler" || name == "joiner" || name == "lipsum") {
    return make_function(name, [name](Arguments&) -> Value { unsupported("'", name, "'"); });
  }
  return std::nullopt;
}

std::tm local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return local;
}

Value strftime_at(const std::tm& moment) {
  return make_function("strftime_now", [moment](Arguments& arguments) { return strftime(moment, arguments); });
}

Value make_function(std::string_view name, std::function<Value(Arguments&)> body, Extent captured) {
  return {std::make_shared<Function>(name, std::move(body), captured)};
}

Entries entries_from(Arguments& arguments) {
  Entries entries;
  if (arguments.has_positional()) {
    const Value source = arguments.take("");
    source.require_defined();
    for (const Value& pair : items_of(source.dict() ? dict_view(*source.dict(), ListKind::kItems) : source)) {
      const Items parts = items_of(pair);
      if (parts.size() != 2) fail("a dict is made of pairs of key and value");
      set_entry(entries, parts[0], parts[1]);
    }
  }
  for (const auto& [name, value] : arguments.take_all_named()) set_entry(entries, name, value);
  return entries;
}

}  // namespace shardtune::text::jinja

#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "text/jinja/budget.h"

namespace shardtune::text::jinja {

// A fault in a template, or one that the template raised. The innermost caller that knows the line adds it.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, int line) : std::runtime_error(message), line_(line) {}

  int line() const { return line_; }
  void locate(int line) { line_ = line_ == 0 ? line : line_; }

 private:
  int line_;
};

template <typename... Parts>
[[noreturn]] void fail_at(int line, const Parts&... parts) {
  std::string message;
  (message.append(parts), ...);
  throw Error(message, line);
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  fail_at(0, parts...);
}

// For valid Jinja that this interpreter would otherwise get wrong.
template <typename... Parts>
[[noreturn]] void unsupported(const Parts&... feature) {
  fail(feature..., " is not supported; rewrite the template without it");
}

// Templates come with downloaded models, so one that runs away must end in an error, not exhaust the stack or memory.
constexpr size_t kMaxTextBytes = (size_t{1} << 28) / kBudgetDivisor;
constexpr size_t kMaxItems = (size_t{1} << 22) / kBudgetDivisor;
constexpr int kMaxNesting = 200;

inline void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail("the template builds a text of more than 256 MiB");
}

inline void check_item_count(size_t items) {
  if (items > kMaxItems) fail("the template builds a list of more than ", std::to_string(kMaxItems), " items");
}

// Counts one level of recursion for as long as it lives.
class NestingGuard {
 public:
  NestingGuard(int& depth, int limit) : depth_(depth) {
    if (depth_ >= limit) fail("the template nests or recurses too deeply");
    ++depth_;
  }
  NestingGuard(const NestingGuard&) = delete;
  NestingGuard& operator=(const NestingGuard&) = delete;
  ~NestingGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace shardtune::text::jinja

#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "base/error.h"

// Errors whose remedy depends on who asked. A terminal is told of a flag or a variable, where a page has a button.
namespace shardtune {

// If this variable is set, a verb that ends with such an error first prints a line with its code.
constexpr const char* kErrorCodesVariable = "SHARDTUNE_ERROR_CODES";

struct ErrorCode {
  static ErrorCode of(const std::exception& error);

  // From what a verb printed to its standard error.
  static ErrorCode printed_in(std::string_view messages);
  void print_if_asked() const;

  std::string name;   // One of those in docs/studio-api.md. Empty for an error that has none.
  std::string cause;  // The message without its remedy.
};

class CodedError : public InputError {
 public:
  using InputError::InputError;

  template <typename... Args>
  CodedError(ErrorCode code, fmt::format_string<Args...> message, Args&&... args)
      : InputError(message, std::forward<Args>(args)...), code_(std::move(code)) {}

  const ErrorCode& code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace shardtune

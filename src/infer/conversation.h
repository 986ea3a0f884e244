#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "infer/decoding.h"
#include "infer/inference.h"

// Both hand each answer to `print`, piece by piece as it is written, and end it with a newline.
namespace shardtune::infer {

using Printer = std::function<void(std::string_view)>;

// Throws InputError.
void check_raw_has_no_system(bool raw, const Decoding& decoding);

// With `raw` there is no chat template.
void generate_text(const ModelInUse& model, const Decoding& decoding, const std::string& prompt, bool raw,
                   const Printer& print);

// Answers each message that `read` gives, until it gives none or /exit. The message /clear starts a new chat.
void chat(const ModelInUse& model, const Decoding& decoding, const std::function<std::optional<std::string>()>& read,
          const Printer& print);

// The same for programs: each line that `read` gives is a request in JSON, and each that is printed an event.
// docs/evaluation.md has both. A request's fields override `decoding`.
void chat_in_json(const ModelInUse& model, const Decoding& decoding,
                  const std::function<std::optional<std::string>()>& read, const Printer& print);

}  // namespace shardtune::infer

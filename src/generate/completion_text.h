#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "data/encode/chat_format.h"

namespace shardtune::generate {

// The `eos_token_id` of the model in this folder.
std::vector<int32_t> configured_stop_tokens(const fs::path& folder);

// Where a model's answer ends, and what it says.
class CompletionText {
 public:
  // Stops where `format` ends an answer, and at the EOS tokens of the generation_config.json, or else the config.json,
  // of `model_folder`.
  CompletionText(data::ChatFormat format, const fs::path& model_folder);

  // The same, but it also stops at each of `stop_strings`, which may spell a special token.
  CompletionText stopping_at(std::span<const std::string> stop_strings) const;

  const data::ChatFormat& format() const { return format_; }
  const std::vector<int32_t>& stop_tokens() const { return stop_tokens_; }

  struct Decoded {
    size_t whole_characters() const;  // In bytes: without the start of one that the next token may complete.

    std::string text;
    size_t settled = 0;    // The bytes that no later token can change.
    bool stopped = false;  // By a stop string or an end marker of several tokens, which `text` leaves out.
  };

  // `context` is text that the completion continues, which decides whether it starts with a space. A stop string may
  // begin in it.
  Decoded decode(std::span<const int32_t> completion, std::span<const int32_t> context = {}) const;

 private:
  data::ChatFormat format_;
  std::vector<int32_t> stop_tokens_;
  std::vector<std::string> stop_texts_;
};

}  // namespace shardtune::generate

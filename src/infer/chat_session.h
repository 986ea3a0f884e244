#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "generate/completion_text.h"
#include "generate/running_batch.h"
#include "generate/token_scores.h"
#include "infer/decoding.h"
#include "infer/inference.h"

namespace shardtune::infer {

// A model that answers prompts as they come, in one running batch.
class ChatSession {
 public:
  struct Prompt {
    generate::Request request;
    bool continues = false;  // The answer is the rest of the prompt's own text.
  };

  struct Answer {
    const char* finish_reason() const { return is_cut ? "length" : "stop"; }

    std::string text;
    int64_t tokens = 0;
    bool is_cut = false;  // At the most tokens.
  };

  struct Limits {
    int64_t at_once = 1;
    // The cache of several texts may take 1 GiB, or with this a quarter of the memory that the weights leave.
    bool follows_free_memory = false;
  };

  // A Decoding as the answers need it.
  struct Style {
    // For the next answer, which samples with another seed.
    void reseed();

    generate::Sampling sampling;
    std::shared_ptr<const generate::CompletionText> text;
  };

  // Each may be absent. The last two are as in generate::Order.
  struct Listeners {
    std::optional<int64_t> likeliest;  // If given, each token is scored, beside so many of the likeliest.
    // Gets the text that each token settles, which may be none, and the scores of the tokens that begin in it.
    std::function<void(std::string_view, std::span<const generate::TokenScores>)> on_text;
    std::function<void(const Answer&)> on_end;
    std::function<bool()> is_given_up;
    std::function<void(const std::exception_ptr&)> on_failure;
  };

  ChatSession(const ModelInUse& model, const Decoding& decoding);

  // Throws InputError.
  Style style_of(const Decoding& decoding) const;
  Style& style() { return style_; }  // The session's own.

  const planning::ModelSettings& settings() const { return settings_; }
  const data::ChatFormat& format() const { return format_; }
  const ModelInUse& model() const { return model_; }
  int64_t max_positions() const { return settings_.config.max_positions; }

  // The messages that a chat starts with.
  Json opening() const;

  // These throw InputError.
  void check(const generate::Tokens& prompt) const;
  void check_can_chat() const;

  // Reads the weights, and then runs `talk`, which may call the functions below.
  void with_model(const Limits& limits, const std::function<void()>& talk);

  // What is started goes on as this advances.
  generate::RunningBatch& batch() { return *batch_; }

  void start(Prompt prompt, const Style& style, Listeners listeners);

  // Gives `on_text` no text, and the scores of each token of `text` but the first, which nothing predicts.
  void start_scoring(const generate::Tokens& text, Listeners listeners);

 private:
  const ModelInUse& model_;
  std::optional<std::string> system_;
  planning::ModelSettings settings_;
  data::ChatFormat format_;
  generate::CompletionText models_text_;
  Style style_;
  generate::RunningBatch* batch_ = nullptr;  // Only within `with_model`.
};

}  // namespace shardtune::infer

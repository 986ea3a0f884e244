#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "generate/completion_text.h"
#include "generate/generator.h"
#include "generate/token_scores.h"
#include "infer/decoding.h"
#include "infer/inference.h"

namespace shardtune::infer {

// A model that answers one prompt after another.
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

  // Gets the text that each token settles, which may be none, and if they were asked for the scores of the tokens that
  // begin in it. The answer ends if it returns false.
  using Listener = std::function<bool(std::string_view, std::span<const generate::TokenScores>)>;

  ChatSession(const ModelInUse& model, const Decoding& decoding);

  // For the answers from now on. Throws InputError.
  void set_decoding(const Decoding& decoding);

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
  void with_model(const std::function<void()>& talk);

  // With `likeliest`, each token is scored, beside so many of the likeliest. The next answer samples with another seed.
  Answer answer(const Prompt& prompt, std::optional<int64_t> likeliest, const Listener& listener);

  // Answers them all at once, and hands over each as it ends.
  void answer_each(std::span<const Prompt> prompts, const std::function<void(size_t, const Answer&)>& on_answer);

  // Scores each token of `text` but the first, which nothing predicts, for as long as `take` returns true.
  void score(const generate::Tokens& text, int64_t likeliest, const std::function<bool(generate::TokenScores)>& take);

 private:
  struct Loaded {
    const model::Config& config;
    planning::Engine& engine;
    comm::Group& group;
    std::optional<generate::Generator> generator;
  };

  generate::Generator& generator_with(const generate::Room& room);
  generate::CompletionText::Decoded decode(const Prompt& prompt, std::span<const int32_t> completion) const;
  Answer whole_answer(const Prompt& prompt, std::span<const int32_t> completion) const;

  const ModelInUse& model_;
  Decoding decoding_;
  generate::Sampling sampling_;
  planning::ModelSettings settings_;
  data::ChatFormat format_;
  generate::CompletionText models_text_;
  generate::CompletionText text_;  // With the decoding's stop strings.
  Loaded* loaded_ = nullptr;       // Only within `with_model`.
};

}  // namespace shardtune::infer

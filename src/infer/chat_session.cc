#include "infer/chat_session.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/random.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"
#include "launch/free_space.h"
#include "ops/gpu.h"
#include "ops/gpu/driver.h"

namespace shardtune::infer {
namespace {

constexpr int64_t kUsualBatchBytes = int64_t{1} << 30;

int64_t free_bytes_beside(const ops::Kernels& kernels) {
  return kernels.is_on_host() ? launch::free_memory() : ops::gpu::driver::free_bytes(ops::selected_gpu().value_or(0));
}

generate::Sampling sampling_of(const Decoding& decoding, uint64_t seed) {
  const bool narrows = decoding.top_k || decoding.top_p;
  const generate::Sampling sampling{decoding.repetition_penalty, decoding.temperature.value_or(narrows ? 1 : 0),
                                    decoding.top_k.value_or(0), decoding.top_p.value_or(1),
                                    decoding.seed.value_or(seed)};
  const auto require = [](bool holds, const char* flag, double value, const char* range) {
    if (!holds || !std::isfinite(value)) throw InputError("{} is {}, but must be {}", flag, value, range);
  };
  require(sampling.temperature >= 0, "--temperature", sampling.temperature, "at least 0");
  require(sampling.top_k >= 0, "--top-k", static_cast<double>(sampling.top_k), "at least 0");
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "--top-p", sampling.top_p, "from 0 to 1");
  require(sampling.repetition_penalty > 0, "--repetition-penalty", sampling.repetition_penalty, "above 0");
  for (const std::string& stop : decoding.stop) {
    if (stop.empty() || !data::is_utf8(stop))
      throw InputError("--stop is empty or not UTF-8; give the text to stop at");
  }
  return sampling;
}

// Turns an answer's tokens into text as they come.
class AnswerWriter {
 public:
  AnswerWriter(const ChatSession::Prompt& prompt, const ChatSession::Style& style, ChatSession::Listeners listeners)
      : context_(prompt.continues ? prompt.request.prompt : generate::Tokens()),
        max_tokens_(prompt.request.max_tokens),
        text_(style.text),
        listeners_(std::move(listeners)) {}

  void hear_logits(std::span<const float> logits) { logits_.assign(logits.begin(), logits.end()); }

  // Returns whether to go on.
  bool hear_token(std::span<const int32_t> completion) {
    const generate::CompletionText::Decoded decoded = text_->decode(completion, context_);
    if (listeners_.likeliest) {
      scores_.push_back(generate::TokenScores::of(completion.back(), logits_, *listeners_.likeliest));
      starts_.push_back(decoded.whole_characters());
    }
    tell_up_to(decoded.text, decoded.settled, /*with_all_scores=*/false);
    return !decoded.stopped;
  }

  void finish(std::span<const int32_t> completion) {
    const generate::CompletionText::Decoded whole = text_->decode(completion, context_);
    tell_up_to(whole.text, whole.text.size(), /*with_all_scores=*/!whole.stopped);
    if (listeners_.on_end)
      listeners_.on_end({whole.text, std::ssize(completion), !whole.stopped && std::ssize(completion) == max_tokens_});
  }

 private:
  void tell_up_to(std::string_view text, size_t end, bool with_all_scores) {
    if (!listeners_.on_text) return;
    const size_t start = std::exchange(bytes_told_, std::max(bytes_told_, end));
    const size_t first = scores_told_;
    while (scores_told_ < scores_.size() && (with_all_scores || starts_[scores_told_] < end)) ++scores_told_;
    listeners_.on_text(end > start ? text.substr(start, end - start) : "",
                       std::span(scores_).subspan(first, scores_told_ - first));
  }

  generate::Tokens context_;
  int64_t max_tokens_;
  std::shared_ptr<const generate::CompletionText> text_;
  ChatSession::Listeners listeners_;
  std::vector<float> logits_;
  std::vector<generate::TokenScores> scores_;
  std::vector<size_t> starts_ = {0};  // Where each scored token begins in the text, and the next would.
  size_t bytes_told_ = 0;
  size_t scores_told_ = 0;
};

}  // namespace

void ChatSession::Style::reseed() { sampling.seed = RandomStream(sampling.seed).at("next answer").bits(0); }

ChatSession::ChatSession(const ModelInUse& model, const Decoding& decoding)
    : model_(model),
      system_(decoding.system),
      settings_(model.recipe),
      format_(planning::load_format(settings_.source, model.recipe)),
      models_text_(format_, planning::folder_with("generation_config.json", settings_.source, model.recipe)),
      style_(style_of(decoding)) {
  format_.tokenizer();  // Throws now if there is none.
  if (style_.sampling.temperature == 0 && (decoding.top_k || decoding.top_p || decoding.seed))
    log::warn("--top-k, --top-p and --seed have no effect at a --temperature of 0, which takes the likeliest token");
}

ChatSession::Style ChatSession::style_of(const Decoding& decoding) const {
  return {sampling_of(decoding, model_.recipe.seed),
          std::make_shared<const generate::CompletionText>(models_text_.stopping_at(decoding.stop))};
}

Json ChatSession::opening() const {
  const std::string trained_with = data::unescaped(model_.recipe.data.system_prompt);
  if (!system_ && trained_with.empty()) return Json::array();
  return Json::array({data::make_message("system", system_.value_or(trained_with))});
}

void ChatSession::check(const generate::Tokens& prompt) const {
  if (prompt.empty()) throw InputError("the prompt is empty, and this model starts from no token; write some text");
  if (const int32_t id = std::ranges::max(prompt); id >= settings_.config.vocabulary) {
    throw InputError(
        "the prompt has the token id {}, outside the model's vocabulary of {}; use the tokenizer that belongs to it",
        id, format_count(settings_.config.vocabulary));
  }
  if (std::ssize(prompt) > max_positions()) {
    log::warn("the prompt has {} tokens, more than the {} that the model was made for",
              format_count(std::ssize(prompt)), format_count(max_positions()));
  }
}

void ChatSession::check_can_chat() const {
  if (settings_.config.head.outputs > 0)
    throw InputError("this model has a head for labels, and cannot chat; `generate` prints its label for a text");
  // A template that refuses the system message should say so before the weights are read.
  Json messages = opening();
  messages.push_back(data::make_message("user", "Hello"));
  format_.prompt_after(messages);
}

void ChatSession::with_model(const Limits& limits, const std::function<void()>& talk) {
  planning::EngineOptions options = inference_options(model_.recipe, 1);
  options.store.experts_on_demand = true;
  const InferenceModel weights(settings_, model_);
  weights.run(options, [&](planning::Engine& engine, comm::Group& /*group*/) {
    // While the cache grows, the old one is there too.
    const int64_t spare = free_bytes_beside(*engine.kernels);
    const int64_t bytes = std::max(std::min(kUsualBatchBytes, spare / 2), limits.follows_free_memory ? spare / 4 : 0);
    generate::RunningBatch batch(weights.architecture().config, engine.decoder, *engine.kernels, {},
                                 generate::Growth{limits.at_once, bytes});
    batch_ = &batch;
    const generate::Round round(engine.decoder);
    talk();
  });
}

void ChatSession::start(Prompt prompt, const Style& style, Listeners listeners) {
  const auto writer = std::make_shared<AnswerWriter>(prompt, style, listeners);
  generate::Order order{
      .request = std::move(prompt.request),
      .sampling = style.sampling,
      .stop_tokens = style.text->stop_tokens(),
      .on_token = [writer](std::span<const int32_t> completion) { return writer->hear_token(completion); },
      .is_given_up = std::move(listeners.is_given_up),
      .on_end = [writer](const generate::Completion& completion) { writer->finish(completion.tokens); },
      .on_failure = std::move(listeners.on_failure)};
  if (listeners.likeliest) order.on_logits = [writer](std::span<const float> logits) { writer->hear_logits(logits); };
  batch_->add(std::move(order));
}

void ChatSession::start_scoring(const generate::Tokens& text, Listeners listeners) {
  const auto on_logits = [text, likeliest = listeners.likeliest.value_or(0), tell = std::move(listeners.on_text),
                          next = size_t{1}](std::span<const float> logits) mutable {
    const generate::TokenScores scores = generate::TokenScores::of(text[next++], logits, likeliest);
    tell("", {&scores, 1});
  };
  batch_->add({.request = {{text.front()}, std::ssize(text) - 1},
               .dictated = {text.begin() + 1, text.end()},
               .on_logits = on_logits,
               .is_given_up = std::move(listeners.is_given_up),
               .on_end = [tell = std::move(listeners.on_end)](const generate::Completion& /*completion*/) { tell({}); },
               .on_failure = std::move(listeners.on_failure)});
}

}  // namespace shardtune::infer

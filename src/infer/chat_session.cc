#include "infer/chat_session.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/random.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"

namespace shardtune::infer {
namespace {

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

}  // namespace

ChatSession::ChatSession(const ModelInUse& model, const Decoding& decoding)
    : model_(model),
      decoding_(decoding),
      sampling_(sampling_of(decoding, model.recipe.seed)),
      settings_(model.recipe),
      format_(planning::load_format(settings_.source, model.recipe)),
      models_text_(format_, planning::folder_with("generation_config.json", settings_.source, model.recipe)),
      text_(models_text_.stopping_at(decoding.stop)) {
  format_.tokenizer();  // Throws now if there is none.
  if (sampling_.temperature == 0 && (decoding.top_k || decoding.top_p || decoding.seed))
    log::warn("--top-k, --top-p and --seed have no effect at a --temperature of 0, which takes the likeliest token");
}

void ChatSession::set_decoding(const Decoding& decoding) {
  sampling_ = sampling_of(decoding, model_.recipe.seed);
  text_ = models_text_.stopping_at(decoding.stop);
  decoding_ = decoding;
}

Json ChatSession::opening() const {
  const std::string trained_with = data::unescaped(model_.recipe.data.system_prompt);
  if (!decoding_.system && trained_with.empty()) return Json::array();
  return Json::array({data::make_message("system", decoding_.system.value_or(trained_with))});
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

void ChatSession::with_model(const std::function<void()>& talk) {
  planning::EngineOptions options = inference_options(model_.recipe, 1);
  options.store.experts_on_demand = true;
  const InferenceModel weights(settings_, model_);
  weights.run(options, [&](planning::Engine& engine, comm::Group& group) {
    Loaded loaded{weights.architecture().config, engine, group};
    loaded_ = &loaded;
    talk();
  });
}

// A lone text gets twice the room, so that a chat that grows keeps its cache for most turns.
generate::Generator& ChatSession::generator_with(const generate::Room& room) {
  std::optional<generate::Generator>& generator = loaded_->generator;
  const generate::Room had = generator ? generator->room() : generate::Room();
  if (!generator || had.requests < room.requests || had.cache_rows < room.cache_rows) {
    const int64_t ample = room.requests == 1 ? std::min(2 * had.cache_rows, max_positions()) : had.cache_rows;
    generator.emplace(loaded_->config, loaded_->engine.decoder, *loaded_->engine.kernels,
                      generate::Room{std::max(room.requests, had.requests), std::max(room.cache_rows, ample)});
  }
  return *generator;
}

generate::CompletionText::Decoded ChatSession::decode(const Prompt& prompt, std::span<const int32_t> completion) const {
  return text_.decode(completion, prompt.continues ? prompt.request.prompt : std::span<const int32_t>());
}

ChatSession::Answer ChatSession::whole_answer(const Prompt& prompt, std::span<const int32_t> completion) const {
  const generate::CompletionText::Decoded whole = decode(prompt, completion);
  return {whole.text, std::ssize(completion), !whole.stopped && std::ssize(completion) == prompt.request.max_tokens};
}

ChatSession::Answer ChatSession::answer(const Prompt& prompt, std::optional<int64_t> likeliest,
                                        const Listener& listener) {
  std::vector<float> logits;
  std::vector<generate::TokenScores> scores;
  std::vector<size_t> starts = {0};  // Where each scored token begins in the text, and the next would.
  size_t bytes_told = 0;
  size_t scores_told = 0;
  const auto tell_up_to = [&](std::string_view text, size_t end, bool with_all_scores) {
    const size_t start = std::exchange(bytes_told, std::max(bytes_told, end));
    const size_t first = scores_told;
    while (scores_told < scores.size() && (with_all_scores || starts[scores_told] < end)) ++scores_told;
    return listener(end > start ? text.substr(start, end - start) : "",
                    std::span(scores).subspan(first, scores_told - first));
  };
  generate::Listeners listeners;
  if (likeliest)
    listeners.on_logits = [&](size_t /*request*/, std::span<const float> row) {
      logits.assign(row.begin(), row.end());
    };
  listeners.on_token = [&](size_t /*request*/, std::span<const int32_t> completion) {
    const generate::CompletionText::Decoded decoded = decode(prompt, completion);
    if (likeliest) {
      scores.push_back(generate::TokenScores::of(completion.back(), logits, *likeliest));
      starts.push_back(decoded.whole_characters());
    }
    return tell_up_to(decoded.text, decoded.settled, /*with_all_scores=*/false) && !decoded.stopped;
  };
  const generate::Tokens completion =
      generator_with({1, prompt.request.cache_rows()})
          .complete({&prompt.request, 1}, text_.stop_tokens(), sampling_, loaded_->group, listeners)
          .front();
  sampling_.seed = RandomStream(sampling_.seed).at("next answer").bits(0);
  const generate::CompletionText::Decoded whole = decode(prompt, completion);
  tell_up_to(whole.text, whole.text.size(), /*with_all_scores=*/!whole.stopped);
  return whole_answer(prompt, completion);
}

void ChatSession::answer_each(std::span<const Prompt> prompts,
                              const std::function<void(size_t, const Answer&)>& on_answer) {
  std::vector<generate::Request> requests;
  generate::Room room{.requests = std::ssize(prompts)};
  for (const Prompt& prompt : prompts) room.cache_rows += requests.emplace_back(prompt.request).cache_rows();
  const generate::Listeners listeners{
      .on_token = [&](size_t i,
                      std::span<const int32_t> completion) { return !decode(prompts[i], completion).stopped; },
      .on_end = [&](size_t i,
                    std::span<const int32_t> completion) { on_answer(i, whole_answer(prompts[i], completion)); }};
  generator_with(room).complete(requests, text_.stop_tokens(), sampling_, loaded_->group, listeners);
}

// The generator keeps what it has seen, so each longer start costs one token's pass.
void ChatSession::score(const generate::Tokens& text, int64_t likeliest,
                        const std::function<bool(generate::TokenScores)>& take) {
  generate::Generator& generator = generator_with({1, std::ssize(text)});
  generate::Request start{.prompt = {text.front()}, .max_tokens = 1};
  for (const int32_t next : std::span(text).subspan(1)) {
    generate::TokenScores scores;
    const auto on_logits = [&](size_t /*request*/, std::span<const float> logits) {
      scores = generate::TokenScores::of(next, logits, likeliest);
    };
    generator.complete({&start, 1}, {}, {}, loaded_->group, {.on_logits = on_logits});
    if (!take(std::move(scores))) return;
    start.prompt.push_back(next);
  }
}

}  // namespace shardtune::infer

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
  if (sampling.temperature == 0 && (narrows || decoding.seed))
    log::warn("--top-k, --top-p and --seed have no effect at a --temperature of 0, which takes the likeliest token");
  return sampling;
}

}  // namespace

ChatSession::ChatSession(const ModelInUse& model, const Decoding& decoding)
    : model_(model),
      decoding_(decoding),
      sampling_(sampling_of(decoding, model.recipe.seed)),
      settings_(model.recipe),
      format_(planning::load_format(settings_.source, model.recipe)),
      text_(text_for(decoding)) {
  format_.tokenizer();  // Throws now if there is none.
}

generate::CompletionText ChatSession::text_for(const Decoding& decoding) const {
  return {format_, planning::folder_with("generation_config.json", settings_.source, model_.recipe), decoding.stop};
}

void ChatSession::set_decoding(const Decoding& decoding) {
  sampling_ = sampling_of(decoding, model_.recipe.seed);
  text_ = text_for(decoding);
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

ChatSession::Answer ChatSession::answer(const generate::Tokens& prompt, bool continues, const Listener& listener) {
  const generate::Request request{prompt, decoding_.max_tokens};
  std::optional<generate::Generator>& generator = loaded_->generator;
  const int64_t rows = generator ? generator->room().cache_rows : 0;
  if (!generator || rows < request.cache_rows()) {
    generator.emplace(loaded_->config, loaded_->engine.decoder, *loaded_->engine.kernels,
                      generate::Room{1, std::max(request.cache_rows(), 2 * rows)});
  }
  const std::span<const int32_t> context = continues ? prompt : std::span<const int32_t>();
  size_t told = 0;
  const auto tell_up_to = [&](std::string_view all, size_t end) {
    const size_t start = std::exchange(told, std::max(told, end));
    return listener(end > start ? all.substr(start, end - start) : "");
  };
  const auto on_token = [&](size_t /*request*/, std::span<const int32_t> completion) {
    const generate::CompletionText::Decoded decoded = text_.decode(completion, context);
    return tell_up_to(decoded.text, decoded.settled) && !decoded.stopped;
  };
  const generate::Tokens completion =
      generator->complete({&request, 1}, text_.stop_tokens(), sampling_, loaded_->group, {on_token}).front();
  sampling_.seed = RandomStream(sampling_.seed).at("next answer").bits(0);
  const generate::CompletionText::Decoded whole = text_.decode(completion, context);
  tell_up_to(whole.text, whole.text.size());
  return {whole.text, std::ssize(completion), !whole.stopped && std::ssize(completion) == request.max_tokens};
}

}  // namespace shardtune::infer

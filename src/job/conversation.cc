#include "job/conversation.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/random.h"
#include "data/messages.h"
#include "data/text_tools.h"
#include "generate/completion_text.h"
#include "generate/generator.h"
#include "job/inference_model.h"
#include "job/scoring.h"

namespace shardtune::job {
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

// A model that answers one prompt after another.
class Speaker {
 public:
  Speaker(const ModelInUse& model, const Decoding& decoding)
      : model_(model),
        decoding_(decoding),
        sampling_(sampling_of(decoding, model.recipe.seed)),
        settings_(model.recipe),
        format_(load_format(settings_.source, model.recipe)),
        text_(format_, folder_with("generation_config.json", settings_.source, model.recipe), decoding.stop) {
    format_.tokenizer();  // Throws now if there is none.
  }

  const ModelSettings& settings() const { return settings_; }
  const data::ChatFormat& format() const { return format_; }
  int64_t max_positions() const { return settings_.config.max_positions; }

  Json opening() const {
    return decoding_.system ? Json::array({data::make_message("system", *decoding_.system)}) : Json::array();
  }

  void check(const generate::Tokens& prompt) const {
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

  // Reads the weights, and then runs `talk`, which may call `answer`.
  void with_model(const std::function<void()>& talk) {
    const EngineOptions options = inference_options(model_.recipe, 1);
    const InferenceModel weights(settings_, model_);
    weights.run(options, [&](Engine& engine, comm::Group& group) {
      Loaded loaded{weights.architecture().config, engine, group};
      loaded_ = &loaded;
      talk();
    });
  }

  // With `continues`, the answer is the rest of the prompt's own text.
  std::string answer(const generate::Tokens& prompt, bool continues, const Printer& print) {
    const generate::Request request{prompt, decoding_.max_tokens};
    std::optional<generate::Generator>& generator = loaded_->generator;
    const int64_t rows = generator ? generator->room().cache_rows : 0;
    if (!generator || rows < request.cache_rows()) {
      generator.emplace(loaded_->config, loaded_->engine.decoder, *loaded_->engine.kernels,
                        generate::Room{1, std::max(request.cache_rows(), 2 * rows)});
    }
    const std::span<const int32_t> context = continues ? prompt : std::span<const int32_t>();
    size_t printed = 0;
    const auto print_up_to = [&](std::string_view all, size_t end) {
      if (end > printed) print(all.substr(printed, end - printed));
      printed = std::max(printed, end);
    };
    const auto on_token = [&](size_t /*request*/, std::span<const int32_t> completion) {
      const generate::CompletionText::Decoded decoded = text_.decode(completion, context);
      print_up_to(decoded.text, decoded.settled);
      return !decoded.stopped;
    };
    const generate::Tokens completion =
        generator->complete({&request, 1}, text_.stop_tokens(), sampling_, loaded_->group, {on_token}).front();
    sampling_.seed = RandomStream(sampling_.seed).at("next answer").bits(0);
    const generate::CompletionText::Decoded whole = text_.decode(completion, context);
    print_up_to(whole.text, whole.text.size());
    print("\n");
    if (!whole.stopped && std::ssize(completion) == request.max_tokens)
      log::info("stopped at --max-tokens {}", request.max_tokens);
    return whole.text;
  }

 private:
  struct Loaded {
    const model::Config& config;
    Engine& engine;
    comm::Group& group;
    std::optional<generate::Generator> generator;
  };

  const ModelInUse& model_;
  const Decoding& decoding_;
  generate::Sampling sampling_;
  ModelSettings settings_;
  data::ChatFormat format_;
  generate::CompletionText text_;
  Loaded* loaded_ = nullptr;  // Only within `with_model`.
};

// Forgets the oldest turns until the model's positions leave room for an answer.
generate::Tokens prompt_that_fits(const Speaker& speaker, int64_t max_tokens, Json& messages) {
  const int64_t longest = speaker.max_positions() - std::min(max_tokens, speaker.max_positions() / 2);
  const int64_t first = std::ssize(speaker.opening());
  generate::Tokens prompt = speaker.format().prompt_after(messages);
  int64_t forgotten = 0;
  for (; std::ssize(prompt) > longest && std::ssize(messages) > first + 1; ++forgotten) {
    messages.erase(messages.begin() + first, messages.begin() + first + 2);
    prompt = speaker.format().prompt_after(messages);
  }
  if (forgotten > 0) {
    log::info("forgot the oldest {}, to stay within the model's {} tokens", counted(forgotten, "exchange"),
              format_count(speaker.max_positions()));
  }
  return prompt;
}

// The text goes in as the samples did: as it is, unless the model is a run on chats.
void print_label(const ModelInUse& model, const Speaker& speaker, const Decoding& decoding, const Json& messages,
                 const Printer& print) {
  const data::Format trained_on = model.recipe.data.format;
  const bool is_chat = trained_on == data::Format::kMessages || trained_on == data::Format::kShareGpt;
  Decoding idle = decoding;
  if (is_chat) idle.system.reset();
  if (idle != Decoding()) log::warn("a head writes no text, so the flags for that have no effect");
  generate::Tokens tokens = speaker.format().head_input(messages);
  if (is_chat) tokens = speaker.format().encode_chat(messages, Json::object()).tokens.input_ids;
  speaker.check(tokens);
  print(predict_label(model, speaker.settings(), tokens) + "\n");
}

}  // namespace

void generate_text(const ModelInUse& model, const Decoding& decoding, const std::string& prompt, bool raw,
                   const Printer& print) {
  if (raw && decoding.system)
    throw InputError("--raw skips the template, and so has no place for --system; leave one out");
  Speaker speaker(model, decoding);
  Json messages = speaker.opening();
  messages.push_back(data::make_message("user", prompt));
  if (speaker.settings().config.head.outputs > 0) return print_label(model, speaker, decoding, messages, print);
  const generate::Tokens tokens = raw ? speaker.format().raw_prompt(prompt) : speaker.format().prompt_after(messages);
  speaker.check(tokens);
  speaker.with_model([&] { speaker.answer(tokens, raw, print); });
}

void chat(const ModelInUse& model, const Decoding& decoding, const std::function<std::optional<std::string>()>& read,
          const Printer& print) {
  Speaker speaker(model, decoding);
  if (speaker.settings().config.head.outputs > 0)
    throw InputError("this model has a head for labels, and cannot chat; `generate` prints its label for a text");
  Json messages = speaker.opening();
  // A template that refuses the system message should say so before the weights are read.
  messages.push_back(data::make_message("user", "Hello"));
  speaker.format().prompt_after(messages);
  messages = speaker.opening();
  speaker.with_model([&] {
    while (const std::optional<std::string> line = read()) {
      if (data::is_blank(*line)) continue;
      if (data::trimmed(*line) == "/clear") {
        messages = speaker.opening();
        continue;
      }
      messages.push_back(data::make_message("user", *line));
      const generate::Tokens prompt = prompt_that_fits(speaker, decoding.max_tokens, messages);
      speaker.check(prompt);
      messages.push_back(data::make_message("assistant", speaker.answer(prompt, /*continues=*/false, print)));
    }
  });
}

}  // namespace shardtune::job

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <iostream>
#include <memory>
#include <mutex>

#include "base/log.h"
#include "cli/address_flags.h"
#include "cli/verbs.h"
#include "infer/conversation.h"
#include "infer/row_answers.h"
#include "serve/model_server.h"

namespace shardtune::cli {
namespace {

std::optional<std::string> read_line() {
  std::string line;
  return std::getline(std::cin, line) ? std::optional(line) : std::nullopt;
}

// One line, or several while they end in a backslash.
std::optional<std::string> read_message() {
  const bool is_typed = isatty(STDIN_FILENO) != 0;
  static std::once_flag first;
  if (is_typed)
    std::call_once(first,
                   [] { log::info("A line that ends in \\ goes on. /clear starts a new chat, and /exit leaves."); });
  std::optional<std::string> message;
  for (std::string line;;) {
    if (is_typed) std::fputs(message ? ". " : "> ", stderr);
    if (!std::getline(std::cin, line)) return message;
    if (line.ends_with('\r')) line.pop_back();
    message = message.value_or("") + line;
    if (!line.ends_with('\\')) return message;
    message->back() = '\n';
  }
}

void generate(const Arguments& arguments) {
  const infer::ModelInUse model = infer::find_model(arguments.model, arguments.words, infer::Use::kGenerate);
  infer::generate_text(model, arguments.decoding, arguments.prompt, arguments.raw, print);
}

void generate_for_rows(const Arguments& arguments, infer::RowOptions options) {
  options.is_raw = arguments.raw;
  const infer::ModelInUse model = infer::find_model(arguments.model, arguments.words, infer::Use::kAnswerRows);
  infer::answer_rows(model, arguments.decoding, options, print);
}

void chat(const Arguments& arguments) {
  const infer::ModelInUse model = infer::find_model(arguments.model, arguments.words, infer::Use::kGenerate);
  if (arguments.json) return infer::chat_in_json(model, arguments.decoding, read_line, print);
  infer::chat(model, arguments.decoding, read_message, print);
}

void add_decoding(CLI::App& verb, Arguments& arguments, infer::Decoding& decoding) {
  verb.add_option("model", arguments.model, kModelHelp)->required();
  add_words(verb, "overrides", "key=value, as in data.template=none", arguments);
  verb.add_option("--system", decoding.system, "A system message");
  verb.add_option("--max-tokens", decoding.max_tokens, "The most tokens in an answer")
      ->check(CLI::Range(0, 1 << 20))
      ->capture_default_str();
  verb.add_option(
      "--temperature", decoding.temperature,
      "Sample at this temperature. The default is 0, which takes the likeliest token, or 1 with --top-k or --top-p");
  verb.add_option("--top-k", decoding.top_k, "Sample among this many of the likeliest tokens; 0 is all");
  verb.add_option("--top-p", decoding.top_p, "Sample among the fewest tokens that have this probability together");
  verb.add_option("--repetition-penalty", decoding.repetition_penalty,
                  "Above 1, makes the tokens of the prompt and the answer so far less likely")
      ->capture_default_str();
  // One value each time, taken as it is: CLI11 would otherwise read [a,b] as a list.
  verb.add_option_function<std::string>(
          "--stop", [&decoding](const std::string& text) { decoding.stop.push_back(text); },
          "End the answer before this text. May be given several times")
      ->trigger_on_parse();
}

void add_seeded_decoding(CLI::App& verb, Arguments& arguments) {
  add_decoding(verb, arguments, arguments.decoding);
  verb.add_option("--seed", arguments.decoding.seed, "The same seed samples the same text");
}

void add_generate(CLI::App& app, Arguments& arguments) {
  const auto rows = std::make_shared<infer::RowOptions>();
  CLI::App& verb = *app.add_subcommand("generate", "Answer a prompt, or each row of a file");
  CLI::Option* prompt = verb.add_option("--prompt", arguments.prompt, "The user's message");
  CLI::Option* input =
      verb.add_option("--input", rows->input, "A data file, for each row of which a line of JSON is printed")
          ->type_name("FILE")
          ->excludes(prompt);
  verb.add_option("--batch", rows->batch, "The most rows that are answered at once")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str()
      ->needs(input);
  verb.add_flag("--with-rows", rows->with_rows, "Give each row's own cells too, as `row`")->needs(input);
  verb.add_flag("--raw", arguments.raw, "Continue the prompt as it is, without the chat template");
  add_seeded_decoding(verb, arguments);
  verb.callback([rows, prompt, input, &arguments] {
    if (input->count() > 0) return generate_for_rows(arguments, *rows);
    if (prompt->count() == 0) throw InputError("there is nothing to answer; add --prompt TEXT or --input FILE");
    generate(arguments);
  });
}

void add_serve(CLI::App& app, Arguments& arguments) {
  const auto options = std::make_shared<serve::Options>();
  CLI::App& verb = *app.add_subcommand("serve", "Serve a model over OpenAI's API");
  add_address_flags(verb, options->bind, options->host_names);
  verb.get_option("--allow-host")->allow_extra_args(false);  // Or it would take the model for a second name.
  verb.add_option("--name", options->name, "What requests call the model (as it is given here)");
  add_decoding(verb, arguments, options->decoding);
  verb.add_option("--batch", options->batch, "The most answers that are written at once")
      ->capture_default_str()
      ->check(CLI::Range(1, 4096));
  verb.footer(
      "A request's own fields override these flags. Beyond loopback it asks for a token\n"
      "as the API key: SHARDTUNE_SERVE_TOKEN, or else a new one that it prints.");
  verb.callback([options, &arguments] {
    if (options->name.empty()) options->name = arguments.model;
    const infer::ModelInUse model = infer::find_model(arguments.model, arguments.words, infer::Use::kGenerate);
    serve::serve_model(model, *options, [](const std::string& url) { print(url + "\n"); });
  });
}

}  // namespace

void add_generation_verbs(CLI::App& app, Arguments& arguments) {
  add_generate(app, arguments);
  CLI::App& chat = add_verb(app, "chat", "Talk with a model, a message to a line", cli::chat, arguments);
  chat.add_flag("--json", arguments.json, "For programs: read whole chats and print answers as JSON lines");
  add_seeded_decoding(chat, arguments);
  add_serve(app, arguments);
}

}  // namespace shardtune::cli

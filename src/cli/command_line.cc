#include "cli/command_line.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "cli/publish_verbs.h"
#include "cli/verbs.h"
#include "recipe/recipe.h"

namespace shardtune::cli {
namespace {

constexpr const char* kModelHelp = "A model folder, a Hub id, an adapter folder or a finished run";

CLI::App& add_verb(CLI::App& app, const char* name, const char* description, void (*verb)(const Arguments&),
                   Arguments& arguments) {
  return *app.add_subcommand(name, description)->callback([verb, &arguments] { verb(arguments); });
}

void add_words(CLI::App& verb, const char* name, const char* description, Arguments& arguments) {
  verb.add_option(name, arguments.words, description)->type_name("");
}

void add_recipe(CLI::App& verb, Arguments& arguments) {
  add_words(verb, "recipe", "A YAML recipe, key=value overrides, or the one and then the others", arguments);
  verb.footer(recipe::keys_help());
}

void add_rank_counts(CLI::App& verb, job::LaunchFlags& launch) {
  verb.add_option("--nproc,--nproc-per-node,--nproc_per_node", launch.ranks_per_host, "The ranks on each host")
      ->check(CLI::Range(1, 1024));
  verb.add_option("--nnodes", launch.hosts, "The number of hosts")->check(CLI::Range(1, 4096));
}

void add_verbs(CLI::App& app, Arguments& arguments) {
  job::LaunchFlags& launch = arguments.launch;
  CLI::App& train = add_verb(app, "train", "Fine-tune a model", cli::train, arguments);
  add_recipe(train, arguments);
  add_rank_counts(train, launch);
  train.add_option("--node-rank,--node_rank", launch.host_index, "Which of the hosts this is, from 0")
      ->check(CLI::NonNegativeNumber);
  train.add_option("--master-addr,--master_addr", launch.master_address, "The host of rank 0");
  train.add_option("--master-port,--master_port", launch.master_port, "The port on it at which the ranks meet (29500)")
      ->check(CLI::Range(1, 65535));
  train.add_flag("--profile", arguments.profile,
                 "Show the steps' time by kernel and by what they waited for, and write a Perfetto trace");

  CLI::App& plan =
      add_verb(app, "plan", "Predict a run's memory and traffic, without its weights", cli::plan, arguments);
  add_recipe(plan, arguments);
  add_rank_counts(plan, launch);
  plan.add_flag("--json", arguments.json, "Print the plan as JSON");

  CLI::App& data = add_verb(app, "data", "Show the training samples and what is trained in them", cli::data, arguments);
  add_recipe(data, arguments);
  data.add_flag("--json", arguments.json, "Print every sample's input_ids and labels, one to a line");

  CLI::App& eval = add_verb(app, "eval", "Score a model on data.validation", cli::eval, arguments);
  eval.add_option("model", arguments.model, kModelHelp)->required();
  add_words(eval, "overrides", "key=value, as in data.validation=test.csv", arguments);
  eval.add_flag("--json", arguments.json, "Print the scores as JSON");
  eval.add_flag("--exact-match", arguments.exact_match,
                "Also generate each sample's last answer, and count those that match");
  eval.add_option("--show", arguments.show, "Print this many of those answers")->check(CLI::NonNegativeNumber);

  CLI::App& generate = add_verb(app, "generate", "Print a model's greedy answer to a prompt", cli::generate, arguments);
  generate.add_option("model", arguments.model, kModelHelp)->required();
  add_words(generate, "overrides", "key=value, as in data.template=none", arguments);
  generate.add_option("--prompt", arguments.prompt, "The user's message")->required();
  generate.add_option("--max-tokens", arguments.max_tokens, "The most tokens to generate")
      ->check(CLI::Range(0, 1 << 20))
      ->capture_default_str();
  generate.add_flag("--raw", arguments.raw, "Continue the prompt as it is, without the chat template");
}

void check_verb(CLI::App& app, std::string_view word) {
  std::vector<std::string> verbs;
  for (const CLI::App* verb : app.get_subcommands({})) verbs.push_back(verb->get_name());
  if (word.starts_with('-') || std::ranges::find(verbs, word) != verbs.end()) return;
  throw InputError("this version has no verb \"{}\"; it has {}, and --help describes them", word,
                   fmt::join(verbs, ", "));
}

void parse_and_run(int argc, const char* const* argv) {
  CLI::App app("shardtune fine-tunes language models, sharded over as many ranks as you give it.", "shardtune");
  app.set_version_flag("--version", "shardtune " SHARDTUNE_VERSION);
  app.require_subcommand(1);
  app.get_formatter()->enable_footer_formatting(false);
  Arguments arguments;
  add_verbs(app, arguments);
  add_publish_verbs(app);
  if (argc < 2) throw InputError("name a verb\n\n{}", app.help());
  check_verb(app, argv[1]);
  for (const std::string_view word : std::span(argv, argc)) {
    if (word.starts_with("--") && word.substr(0, word.find('=')).find('.') != std::string_view::npos &&
        word.find(' ') == std::string_view::npos) {
      throw InputError("a recipe key takes no dashes; write {} as {}", word, word.substr(2));
    }
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see `shardtune {}--help`", error.what(), argv[1][0] == '-' ? "" : std::string(argv[1]) + " ");
  }
}

}  // namespace

int run(int argc, const char* const* argv) noexcept {
  // A file that outgrows its limit is then an error with a message, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    parse_and_run(argc, argv);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace shardtune::cli

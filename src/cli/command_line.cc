#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>
#include <cstdio>

#include "base/caller.h"
#include "base/coded_error.h"
#include "base/error.h"
#include "base/wrap.h"
#include "cli/help.h"
#include "cli/slips.h"
#include "cli/verbs.h"
#include "launch/process_limits.h"
#include "launch/rank_meeting.h"
#include "launch/stop_request.h"

namespace shardtune::cli {
namespace {

void add_recipe(CLI::App& verb, Arguments& arguments) {
  add_words(verb, "recipe", "A YAML file of keys, key=value words, or both", arguments);
  verb.set_help_all_flag("--help-all", "Show every flag and every recipe key");
}

// Returns --nproc.
CLI::Option& add_rank_counts(CLI::App& verb, launch::LaunchFlags& launch) {
  CLI::Option& ranks =
      *verb.add_option("--nproc,--nproc-per-node,--nproc_per_node", launch.ranks_per_host, "The ranks on each host")
           ->check(CLI::Range(1, 1024));
  verb.add_option("--nnodes", launch.hosts, "The number of hosts")->check(CLI::Range(1, 4096));
  return ranks;
}

// The option itself gets the MAX of MIN:MAX.
void accept_range(CLI::Option& option, std::optional<int>& fewest) {
  option.transform([&fewest](const std::string& text) {
    const size_t colon = text.find(':');
    if (colon == std::string::npos) return text;
    if (std::from_chars(text.data(), text.data() + colon, fewest.emplace()).ptr != text.data() + colon)
      throw CLI::ValidationError("write a number, or two as MIN:MAX");
    return text.substr(colon + 1);
  });
}

void add_fault_tolerance(CLI::App& train, CLI::Option& ranks, launch::LaunchFlags& launch) {
  ranks.description(
      "The ranks on each host, one for each GPU. With MIN:MAX, a host goes on without a rank that it loses");
  accept_range(ranks, launch.fewest_ranks);
  CLI::Option& hosts = *train.get_option("--nnodes");
  hosts.description("The number of hosts. With MIN:MAX, a restart goes on with no fewer than MIN");
  accept_range(hosts, launch.fewest_hosts);
  train
      .add_option("--max-restarts,--max_restarts", launch.max_restarts,
                  "How often to go on when a rank or host dies or is silent")
      ->check(CLI::Range(0, 1 << 20));
  train
      .add_option("--local-replicas,--local_replicas", launch.local_replicas,
                  "Start a lighthouse and this many replicas of --nproc ranks here, and restart any that is killed")
      ->check(CLI::Range(1, 64));
}

// With torchft's flags, in its spelling and with dashes.
void add_lighthouse(CLI::App& app, Arguments& arguments) {
  CLI::App& verb = add_verb(app, "lighthouse", "Tell replicas who is in each step", cli::lighthouse, arguments);
  quorum::LighthouseOptions& options = arguments.lighthouse;
  const auto both_spellings = [](std::string name) {
    const std::string first = name;
    std::ranges::replace(name, '_', '-');
    return name == first ? name : first + "," + name;
  };
  const auto add_address = [&](const std::string& name, auto& address, const char* help) {
    const auto set = [name, &address](const std::string& text) {
      const std::optional<comm::Address> parsed = comm::Address::parse(text);
      if (!parsed) throw InputError("{} is '{}', but must be HOST:PORT, as in 0.0.0.0:29510", name, text);
      address = *parsed;
    };
    verb.add_option_function<std::string>(both_spellings(name), set, help)->type_name("HOST:PORT");
  };
  const auto add_number = [&]<typename T>(const char* name, T& value, int lowest, const char* help) {
    verb.add_option_function<int>(
            both_spellings(name), [&value](int number) { value = T(number); }, help)
        ->check(CLI::Range(lowest, std::numeric_limits<int>::max()).description(""))
        ->default_str(std::to_string(value / T(1)));
  };
  add_address("--bind", options.bind, "Where replicas reach it (127.0.0.1:29510). Port 0 is any that is free");
  add_address("--status_bind", options.status_bind, "Where the status page is (the same host, and the next port)");
  verb.add_flag(both_spellings("--allow_anyone"), options.allow_anyone,
                "Ask no caller for the secret, as torchft's clients on other hosts need");
  add_number("--min_replicas", options.rules.min_replicas, 0, "The fewest replicas in a quorum");
  add_number("--start_replicas", options.rules.start_replicas, 1,
             "The replicas that the first quorum waits for, up to the join timeout");
  add_number("--join_timeout_ms", options.rules.join_timeout, 0,
             "How long a majority waits for the other live replicas");
  add_number("--heartbeat_timeout_ms", options.rules.heartbeat_timeout, 1, "How long a silent replica counts as alive");
  add_number("--quorum_tick_ms", options.tick, 1, "How often a quorum that waits is checked");
}

void add_verbs(CLI::App& app, Arguments& arguments) {
  launch::LaunchFlags& launch = arguments.launch;
  CLI::App& train = add_verb(app, "train", "Fine-tune a model", cli::train, arguments);
  add_recipe(train, arguments);
  add_fault_tolerance(train, add_rank_counts(train, launch), launch);
  train.add_option("--node-rank,--node_rank", launch.host_index, "Which of the hosts this is, from 0")
      ->check(CLI::NonNegativeNumber);
  train.add_option("--master-addr,--master_addr", launch.master_address, "The host of rank 0");
  train.add_option("--master-port,--master_port", launch.master_port, "The port on it at which the ranks meet (29500)")
      ->check(CLI::Range(1, 65535));
  for (const char* flag :
       {"--nnodes", "--max-restarts", "--local-replicas", "--node-rank", "--master-addr", "--master-port"})
    train.get_option(flag)->group(kClusterFlags);
  train.add_flag("--profile", arguments.profile, "Show where the steps' time goes, and write a Perfetto trace");
  train.footer("If a run is stopped, the same command continues it.");

  CLI::App& plan = add_verb(app, "plan", "Predict a run's memory and time, without its weights", cli::plan, arguments);
  add_recipe(plan, arguments);
  add_rank_counts(plan, launch);
  plan.add_option("--max-restarts,--max_restarts", launch.max_restarts, "Above 0, count the shadows that the run keeps")
      ->check(CLI::Range(0, 1 << 20));
  plan.add_option("--local-replicas,--local_replicas", launch.local_replicas,
                  "Plan for one of this many replicas, which share this host")
      ->check(CLI::Range(1, 64))
      ->excludes("--nnodes");
  plan.add_flag("--json", arguments.json, "Print the plan as JSON");

  CLI::App& convert = add_verb(app, "convert", "Print another tool's recipe as a native one", cli::convert, arguments);
  convert
      .add_option("recipe", arguments.words,
                  "A file of torchtune, Axolotl, LLaMA-Factory, H2O LLM Studio or DeepSpeed, and any overrides")
      ->required()
      ->type_name("");
  add_rank_counts(convert, launch);

  add_lighthouse(app, arguments);

  CLI::App& data = add_verb(app, "data", "Show the training samples and what is trained in them", cli::data, arguments);
  add_recipe(data, arguments);
  data.add_flag("--json", arguments.json, "Print every sample's input_ids and labels, one to a line");
  data.add_flag("--report", arguments.report, "Print the counts, lengths, problems, findings and five samples as JSON")
      ->excludes("--json");
  data.add_option("--offset", arguments.offset, "The first of those five, from 0")
      ->check(CLI::Range(0, std::numeric_limits<int>::max()).description(""))
      ->needs("--report");

  CLI::App& eval = add_verb(app, "eval", "Score a model on data.validation", cli::eval, arguments);
  eval.add_option("model", arguments.model, kModelHelp)->required();
  add_words(eval, "overrides", "key=value, as in data.validation=test.csv", arguments);
  eval.add_flag("--json", arguments.json, "Print the scores as JSON");
  eval.add_flag("--exact-match", arguments.exact_match,
                "Also generate each sample's last answer, and count those that match");
  eval.add_option("--show", arguments.show, "Print this many of those answers")->check(CLI::NonNegativeNumber);
  eval.add_option("--predictions", arguments.predictions, "Write each sample's prediction to this file, as JSON lines");
  eval.add_option(
      "--reference", arguments.reference,
      "The model that dpo, ipo and hinge compare with, if not the one that the run or adapter started from");
}

[[noreturn]] void refuse(const CLI::App& app, std::span<const char* const> words, const CLI::ParseError& error) {
  if (words[1][0] == '-') throw InputError("{}; see `shardtune --help`", error.what());
  check_flags(*app.get_subcommand(words[1]), words.subspan(2));
  throw InputError("{}; see `shardtune {} --help`", error.what(), words[1]);
}

void parse_and_run(int argc, const char* const* argv) {
  CLI::App app("shardtune fine-tunes language models, sharded over as many ranks as you give it.", "shardtune");
  app.set_version_flag("--version", "shardtune " SHARDTUNE_VERSION);
  app.require_subcommand(1);
  set_up_help(app);
  Arguments arguments;
  add_verbs(app, arguments);
  add_generation_verbs(app, arguments);
  add_report_verb(app);
  add_publish_verbs(app);
  add_tune_verbs(app);
  add_studio_verb(app);
  add_sample_verb(app);
  add_completion_verb(app);
  if (argc < 2) throw InputError("name a verb\n\n{}", app.help());
  std::vector<const char*> words(argv, argv + argc);
  if (std::string_view(argv[1]) == "help") {
    words.erase(words.begin() + 1);
    words.push_back("--help");
  }
  check_verb(app, words[1]);
  // torchrun's flags may end with a --, but `run` still has --config to come.
  if (std::string_view(argv[1]) == "run") std::erase_if(words, [](std::string_view word) { return word == "--"; });
  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::Success& request) {
    app.exit(request);
  } catch (const CLI::ExtrasError& error) {
    if (std::string_view(argv[1]) != "train") refuse(app, words, error);
    // The flags that it knows have all been read, so it can find the other ranks.
    launch::check_before_meeting(launch::Launch::detect(arguments.launch), [&] { refuse(app, words, error); });
  } catch (const CLI::ParseError& error) {
    refuse(app, words, error);
  }
}

}  // namespace

CLI::App& add_verb(CLI::App& app, const char* name, const char* description, void (*verb)(const Arguments&),
                   Arguments& arguments) {
  CLI::App& added = *app.add_subcommand(name, description);
  return *added.callback([verb, &added, &arguments] {
    check_no_flag_is_key(added, arguments.words);
    verb(arguments);
  });
}

void add_words(CLI::App& verb, const char* name, const char* description, Arguments& arguments) {
  verb.add_option(name, arguments.words, description)->type_name("");
}

int run(int argc, const char* const* argv) noexcept {
  // A file that outgrows its limit is then an error with a message, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  launch::adapt_to_ulimits();
  try {
    Caller::end_with_it();
    parse_and_run(argc, argv);
    return 0;
  } catch (const launch::Interrupted& stop) {
    std::fprintf(stderr, "%s\n", wrap_clauses(stop.what()).c_str());
    return 1;
  } catch (const std::exception& error) {
    ErrorCode::of(error).print_if_asked();
    std::fprintf(stderr, "error: %s\n", launch::explain(error).c_str());
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace shardtune::cli

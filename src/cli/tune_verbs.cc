
#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <memory>
#include <thread>

#include "base/environment.h"
#include "base/log.h"
#include "cli/recipe_input.h"
#include "cli/verbs.h"
#include "comm/address.h"
#include "hub/names.h"
#include "ops/gpu.h"
#include "recipe/foreign/built_in.h"
#include "recipe/foreign/torchtune.h"

namespace shardtune::cli {
namespace {

namespace foreign = recipe::foreign;

struct Given {
  Arguments train;
  std::string config;
  std::string ranks;
  std::string hosts;
  std::string endpoint;
  bool standalone = false;
  std::vector<std::string> idle_flags;
  std::string destination;
  bool no_clobber = false;
  bool force = false;
  bool make_parents = false;
};
using Shared = std::shared_ptr<Given>;

std::string both_spellings(std::string flag) {
  const std::string first = flag;
  std::replace(flag.begin() + 2, flag.end(), '-', '_');
  return flag == first ? flag : first + "," + flag;
}

int count_in(std::string_view flag, std::string_view text, int lowest, int highest) {
  int count = -1;
  if (std::from_chars(text.data(), text.data() + text.size(), count).ptr != text.data() + text.size() ||
      count < lowest || count > highest) {
    throw InputError("{} is '{}', but must be a whole number from {} to {}", flag, text, lowest, highest);
  }
  return count;
}

int ranks_in(const std::string& text) {
  if (text != "auto" && text != "gpu" && text != "cpu") return count_in("--nproc-per-node", text, 1, 1024);
  const int gpus = text == "cpu" ? 0 : ops::find_gpus().count;
  if (gpus > 0 || text == "gpu") return std::max(gpus, 1);
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

void complete_launch(const Given& given, launch::LaunchFlags& launch) {
  if (!given.ranks.empty()) launch.ranks_per_host = ranks_in(given.ranks);
  if (!given.hosts.empty()) {
    const size_t colon = given.hosts.find(':');
    launch.hosts = count_in("--nnodes", given.hosts.substr(colon + 1), 1, 4096);
    if (colon != std::string::npos) launch.fewest_hosts = count_in("--nnodes", given.hosts.substr(0, colon), 1, 4096);
  }
  if (launch.hosts.value_or(1) == 1) return;
  if (given.standalone) throw InputError("--standalone is for one host, but --nnodes is {}; leave it out", given.hosts);
  if (const auto node = environment_variable("SLURM_NODEID"); node && !launch.host_index)
    launch.host_index = count_in("SLURM_NODEID", *node, 0, 4095);
  if (given.endpoint.empty()) return;
  if (!launch.host_index)
    throw InputError("hosts are not numbered as they arrive; add --node-rank, with 0 on the host of --rdzv-endpoint");
  const std::optional<comm::Address> address =
      comm::Address::parse(given.endpoint.find(':') == std::string::npos ? given.endpoint + ":29400" : given.endpoint);
  if (!address) throw InputError("--rdzv-endpoint is '{}', but must be HOST:PORT", given.endpoint);
  launch.master_address = address->host;
  launch.master_port = address->port;
}

void run_recipe(Given& given) {
  Arguments& arguments = given.train;
  complete_launch(given, arguments.launch);
  arguments.tune_recipe = std::exchange(arguments.words.front(), given.config);
  const foreign::TuneRecipe& recipe = foreign::find_tune_recipe(arguments.tune_recipe);
  const launch::Launch launch = launch::Launch::detect(arguments.launch);
  log::set_quiet(launch.first_rank != 0);
  if (!recipe.distributed && launch.ranks > 1)
    throw InputError("{} is for one rank, not {}; use its _distributed twin", recipe.name, launch.ranks);
  if (recipe.name != arguments.tune_recipe)
    log::info("{} is taken for torchtune's {}: no Python is run, so edits to it have no effect", arguments.tune_recipe,
              recipe.name);
  if (!given.endpoint.empty() && launch.starts_all()) given.idle_flags.emplace_back("--rdzv-endpoint");
  if (!given.idle_flags.empty()) log::info("flags with no effect: {}", fmt::join(given.idle_flags, ", "));
  train(arguments);
}

void add_run(CLI::App& app, const Shared& given) {
  CLI::App& verb = *app.add_subcommand("run", "Train as torchtune's `tune run` does");
  launch::LaunchFlags& launch = given->train.launch;
  verb.add_option("recipe", given->train.words,
                  "A recipe that `ls` lists, and then overrides: torchtune's or native ones")
      ->required()
      ->type_name("");
  verb.add_option("--config", given->config, "A config that `ls` lists, or a file")->required();
  verb.add_option("--nproc," + both_spellings("--nproc-per-node"), given->ranks,
                  "The ranks on each host: a number, auto, gpu or cpu");
  verb.add_option("--nnodes", given->hosts, "The number of hosts, or MIN:MAX with --max-restarts");
  verb.add_option(both_spellings("--node-rank"), launch.host_index, "Which of the hosts this is, from 0")
      ->check(CLI::NonNegativeNumber);
  verb.add_option(both_spellings("--master-addr"), launch.master_address, "The host of rank 0");
  verb.add_option(both_spellings("--master-port"), launch.master_port, "The port on it at which the ranks meet")
      ->check(CLI::Range(1, 65535));
  verb.add_option(both_spellings("--rdzv-endpoint"), given->endpoint, "Both of those, as HOST:PORT");
  verb.add_option(both_spellings("--max-restarts"), launch.max_restarts,
                  "How often to restart when a rank dies or freezes")
      ->check(CLI::Range(0, 1 << 20));
  verb.add_flag("--standalone", given->standalone, "One host, as is the default");
  for (const std::string flag :
       {"--rdzv-backend", "--rdzv-id", "--rdzv-conf", "--monitor-interval", "--start-method", "--log-dir",
        "--local-addr", "--local-ranks-filter", "--role", "--redirects", "--tee"}) {
    const char* const letter = flag == "--redirects" ? "-r," : flag == "--tee" ? "-t," : "";
    const auto note = [given, flag](const std::string& /*value*/) { given->idle_flags.push_back(flag); };
    verb.add_option_function<std::string>(letter + both_spellings(flag), note)
        ->group("torchrun's flags that have no effect");
  }
  verb.callback([given] { run_recipe(*given); });
}

std::string text_of_config(const std::string& name) {
  if (const std::optional<std::string> text = foreign::built_in_config(name)) return *text;
  if (std::ranges::count(foreign::tune_recipes(), name, &foreign::TuneRecipe::name) > 0)
    throw InputError("{} is a recipe, which is part of the program and no Python file; name a config", name);
  throw InputError("{} is no built-in config; the nearest that `shardtune ls` lists is {}", name,
                   foreign::nearest_built_in_config(name));
}

void copy_config(const Given& given) {
  const std::string text = text_of_config(given.config);
  if (hub::is_url(given.destination))
    throw InputError("the destination is {}, but only local files can be written; name one", given.destination);
  fs::path file = given.destination;
  std::error_code unreadable;
  if (!file.has_filename() || fs::is_directory(file, unreadable)) file /= fs::path(given.config).filename();
  const std::string ending = absl::AsciiStrToLower(file.extension().string());
  if (ending != ".yaml" && ending != ".yml") file += ".yaml";
  if (given.no_clobber && fs::exists(file, unreadable))
    return log::info("{} exists, and is left as it is", file.string());
  if (!given.force && fs::exists(file, unreadable) && read_file(file) != text)
    throw InputError("{} exists and differs from {}; name another file, or add --force", file.string(), given.config);
  const fs::path folder = fs::absolute(file).parent_path();
  if (!given.make_parents && !fs::is_directory(folder, unreadable))
    throw InputError("the folder {} does not exist; add --make-parents", folder.string());
  create_folder(folder);
  write_file_atomically(file, text);
  print(file.string() + "\n");
}

}  // namespace

void add_tune_verbs(CLI::App& app) {
  const Shared given = std::make_shared<Given>();
  add_run(app, given);
  app.add_subcommand("ls", "List the recipes and built-in configs of `run`")->callback([] {
    print(foreign::list_built_in_configs());
  });

  CLI::App& cat = *app.add_subcommand("cat", "Print a built-in config");
  cat.add_option("config", given->config, "A config that `ls` lists")->required();
  cat.callback([given] { print(text_of_config(given->config)); });

  CLI::App& cp = *app.add_subcommand("cp", "Copy a built-in config to a file");
  cp.add_option("config", given->config, "A config that `ls` lists")->required();
  cp.add_option("destination", given->destination, "A file or a folder")->required();
  cp.add_flag("-n,--no-clobber", given->no_clobber, "Leave a file that exists");
  cp.add_flag("-f,--force", given->force, "Replace a file that exists");
  cp.add_flag("--make-parents", given->make_parents, "Create missing folders");
  cp.callback([given] { copy_config(*given); });

  CLI::App& validate = *app.add_subcommand("validate", "Check a recipe or config, without its model or data");
  validate.add_option("config", given->train.words, "A file or a built-in config, and any overrides")->required();
  validate.callback([given] {
    import_words(given->train.words, /*ranks=*/1);
    print(fmt::format("{} is well-formed\n", given->train.words.front()));
  });
}

}  // namespace shardtune::cli

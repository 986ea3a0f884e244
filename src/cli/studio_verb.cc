#include <CLI/CLI.hpp>
#include <memory>

#include "cli/address_flags.h"
#include "cli/verbs.h"
#include "studio/studio.h"

namespace shardtune::cli {

void add_studio_verb(CLI::App& app) {
  const auto options = std::make_shared<studio::Options>();
  options->version = SHARDTUNE_VERSION;
  CLI::App& verb = *app.add_subcommand("studio", "Prepare data, train, chat and publish in the browser");
  add_address_flags(verb, options->bind, options->host_names);
  verb.add_option("--workspace", options->workspace, "The folder with the data and the runs (the current one)")
      ->type_name("FOLDER");
  verb.add_option("--allow-folder", options->other_folders,
                  "Another folder that recipes may name, such as one with models. May be given several times")
      ->type_name("FOLDER");
  verb.add_option("--max-upload", options->max_upload_bytes, "The largest file that may be uploaded (2GiB)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 50).description(""))
      ->type_name("SIZE");
  verb.footer("Beyond loopback it asks for a token: SHARDTUNE_STUDIO_TOKEN, or else a new one that it prints.");
  verb.callback([options] { studio::serve(*options, [](const std::string& url) { print(url + "\n"); }); });
}

}  // namespace shardtune::cli

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstring>
#include <memory>

#include "cli/verbs.h"
#include "hub/snapshot.h"
#include "publish/publish.h"

namespace shardtune::cli {
namespace {

constexpr const char* kBaseHelp = "Where the base model is, if not where the run or adapter says";
constexpr const char* kFolderTypes = "fp32, bf16 or fp16 (the model's own)";

struct PublishArguments {
  std::string source;
  std::string out;
  std::string staging;
  publish::PushOptions push;
  hub::SnapshotOptions download;
};
using SharedArguments = std::shared_ptr<PublishArguments>;

void print_line(const std::string& text) {
  if (std::puts(text.c_str()) < 0 || std::fflush(stdout) != 0) {
    throw RunError("cannot write to standard output: {}", std::strerror(errno));
  }
}

void add_model_options(CLI::App& verb, publish::ExportOptions& options, const char* types) {
  verb.add_option("--dtype", options.type, types);
  verb.add_option("--device", options.device,
                  "Where to multiply an adapter's factors: cpu or cuda (cuda if there is a GPU)")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}).description(""));
  verb.add_option("--max-shard-size", options.shard_bytes, "The largest file, unless one tensor is larger (5GB)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 50).description(""))
      ->type_name("SIZE");
}

void add_merge(CLI::App& app, const SharedArguments& given) {
  CLI::App& verb = *app.add_subcommand("merge", "Merge a LoRA adapter into its base model, in little memory");
  verb.add_option("base", given->push.model.base, "A model folder or a Hub id")->required();
  verb.add_option("adapter", given->source, "A PEFT folder or Hub id, or a LoRA run or checkpoint")->required();
  verb.add_option("out", given->out, "A new folder, or one that this command left unfinished")->required();
  add_model_options(verb, given->push.model, kFolderTypes);
  verb.callback([given] { print_line(publish::merge(given->source, given->out, given->push.model)); });
}

void add_export(CLI::App& app, const SharedArguments& given) {
  publish::ExportOptions& options = given->push.model;
  CLI::App& verb = *app.add_subcommand("export", "Write a run or checkpoint as a Hugging Face folder or a GGUF file");
  verb.add_option("run", given->source, "A run, a checkpoint, an adapter or a model")->required();
  verb.add_option("out", given->out, "A new folder; for GGUF a new file, or a folder to put it in")->required();
  verb.add_option("--format", options.format,
                  "hf, peft for the adapter alone, or gguf for llama.cpp and Ollama (gguf if OUT ends in .gguf)")
      ->check(CLI::IsMember({"hf", "peft", "gguf"}));
  add_model_options(verb, options,
                    "fp32, bf16 or fp16, or for GGUF also q8_0, q6_k, q5_k_m, q4_k_m or q4_0 (the model's own)");
  verb.add_option("--base", options.base, kBaseHelp);
  verb.callback([given] { print_line(publish::export_model(given->source, given->out, given->push.model)); });
}

void add_push(CLI::App& app, const SharedArguments& given) {
  publish::PushOptions& options = given->push;
  CLI::App& verb = *app.add_subcommand("push", "Upload a run as a model, or a folder or file as it is, to the Hub");
  verb.add_option("folder", given->source, "A run, a checkpoint, any other folder or one file")->required();
  verb.add_option("repo", options.upload.repo, "owner/name, or a name of your own; created if need be")->required();
  verb.add_flag("--public", options.upload.make_public, "Make a new repository public, or allow one that is");
  verb.add_flag("--only-new", options.upload.only_new, "Send nothing to a repository that exists");
  verb.add_option("--message", options.upload.message, "The commit's message");
  verb.add_option("--connections", options.upload.connections, "Parts to send at once")
      ->check(CLI::Range(1, 64))
      ->capture_default_str();
  verb.add_flag("--merge", options.merge, "Send an adapter folder merged into its base, as a run is");
  verb.add_option("--base", options.model.base, kBaseHelp);
  add_model_options(verb, options.model, kFolderTypes);
  verb.add_option("--staging-dir", given->staging, "Where one shard at a time is made (in FOLDER)");
  verb.footer("The token comes from HF_TOKEN, or from `hf auth login`.");
  verb.callback([given] {
    given->push.staging = given->staging;
    print_line(publish::push(given->source, given->push));
  });
}

void add_download(CLI::App& app, const SharedArguments& given) {
  hub::SnapshotOptions& options = given->download;
  CLI::App& verb = *app.add_subcommand("download", "Download a repository from the Hub, and print its folder");
  verb.add_option("repo", options.repo, "A Hub id, as in owner/name")->required();
  verb.add_option("--output-dir", given->out, "A folder for plain files, in place of the Hugging Face cache");
  verb.add_option("--ignore-patterns", options.ignore, "Files to leave out, as in '*.bin,original/*'")->delimiter(',');
  verb.add_option("--allow-patterns", options.include, "The only files to take")->delimiter(',');
  verb.add_option("--revision", options.revision, "A branch, tag or commit")->capture_default_str();
  verb.callback([given] {
    given->download.folder = given->out;
    print_line(hub::download_snapshot(given->download));
  });
}

}  // namespace

void add_publish_verbs(CLI::App& app) {
  const SharedArguments given = std::make_shared<PublishArguments>();
  add_merge(app, given);
  add_export(app, given);
  add_push(app, given);
  add_download(app, given);
}

}  // namespace shardtune::cli

#include "cli/help.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <map>

#include "base/wrap.h"
#include "recipe/help.h"
#include "recipe/recipe.h"

namespace shardtune::cli {
namespace {

using Names = std::vector<std::string_view>;

constexpr std::string_view kFirstSteps = R"(To begin, with a table of questions and answers:
  shardtune train model=HuggingFaceTB/SmolLM2-135M-Instruct \
    data.train=train.csv lora.rank=16 output=runs/mine
  shardtune chat runs/mine
)";

// What a verb's help shows beside its arguments.
struct VerbGuide {
  std::string_view examples;
  Names keys;  // The common ones.
};

VerbGuide guide_to(const std::string& verb) {
  static const std::map<std::string, VerbGuide> guides = {
      {"train",
       {R"(  # LoRA, with a tenth of the rows held out for validation
  shardtune train model=HuggingFaceTB/SmolLM2-135M-Instruct \
    data.train=train.csv data.validation=0.1 lora.rank=16 output=runs/mine
  # Train that run further on new data
  shardtune train model=runs/mine data.train=more.jsonl
  # A recipe with one change, sharded over two ranks
  shardtune train recipe.yaml optimizer.lr=1e-4 --nproc 2
)",
        {"model", "data.train", "data.validation", "output", "lora.rank", "lora.quantize", "train.epochs",
         "train.steps", "train.batch", "optimizer.lr", "optimizer.warmup_ratio", "data.max_length", "objective.name",
         "eval.best", "eval.patience", "report.to", "device"}}},
      {"plan",
       {R"(  shardtune plan model=Qwen/Qwen3-8B data.train=train.csv lora.rank=16
  shardtune plan recipe.yaml device=cuda parallel.memory_limit=80GiB --nproc 8
)",
        {"model", "data.train", "data.max_length", "lora.rank", "lora.quantize", "train.batch", "train.recompute",
         "device", "parallel.memory_limit", "parallel.sharding", "parallel.offload"}}},
      {"data",
       {R"(  shardtune data model=HuggingFaceTB/SmolLM2-135M-Instruct data.train=train.csv
  shardtune data recipe.yaml data.prompt=title data.answer=body
)",
        {"model", "data.train", "data.validation", "data.format", "data.prompt", "data.answer", "data.system_prompt",
         "data.split", "data.template", "data.train_on", "data.max_length"}}},
      {"eval", {"  shardtune eval runs/mine data.validation=test.csv --exact-match --show 5\n"}},
      {"report", {R"(  shardtune report runs/mine
  shardtune report runs/mine --data test.csv --output report.html
)"}},
      {"generate", {R"(  shardtune generate runs/mine --prompt 'What is a shard?'
  shardtune generate runs/mine --input questions.csv > answers.jsonl
)"}},
      {"serve", {R"(  shardtune serve runs/mine &
  curl http://127.0.0.1:8000/v1/chat/completions \
    -d '{"messages": [{"role": "user", "content": "Hello"}]}'
)"}},
      {"export",
       {"  shardtune export runs/mine my-model\n  shardtune export runs/mine my-model.gguf --dtype q4_k_m\n"}},
  };
  return guides.contains(verb) ? guides.at(verb) : VerbGuide();
}

std::string verbs_by_purpose(const CLI::App& app) {
  const std::vector<std::pair<std::string_view, Names>> groups = {
      {"Train", {"data", "plan", "train", "studio", "sample"}},
      {"Use a model", {"report", "chat", "generate", "eval", "serve"}},
      {"Share a model", {"export", "merge", "push", "download"}},
      {"Other tools' recipes", {"convert", "validate", "run", "ls", "cat", "cp"}},
      {"More", {}}};
  std::vector<const CLI::App*> left = app.get_subcommands({});
  std::string text;
  const auto show = [&](const CLI::App* verb) {
    text +=
        wrap_words(fmt::format("  {:12}{}", verb->get_name(), verb->get_description()), std::string(14, ' ')) + "\n";
  };
  for (const auto& [heading, names] : groups) {
    text += fmt::format("\n{}:\n", heading);
    for (const std::string_view name : names) {
      const auto verb = std::ranges::find(left, name, &CLI::App::get_name);
      if (verb == left.end()) continue;
      show(*verb);
      left.erase(verb);
    }
  }
  std::ranges::for_each(left, show);
  return text;
}

std::string value_name(const CLI::Option& option) {
  // As in "INT:INT in [1 - 64]" and "TEXT:{hf,peft}".
  const std::string type = option.get_type_name();
  const std::string first = type.substr(0, type.find(':'));
  if (first == "INT" || first == "UINT") return "N";
  if (first == "FLOAT") return "X";
  if (first != "TEXT") return first == "HOST" ? type : first;
  return type.ends_with('}') ? type.substr(type.find('{')) : first;
}

std::string label_of(const CLI::Option& option, bool all_spellings) {
  if (option.get_positional())
    return absl::AsciiStrToUpper(option.get_name()) + (option.get_items_expected_max() > 1 ? "..." : "");
  std::vector<std::string> names;
  for (const std::string& letter : option.get_snames()) names.push_back("-" + letter);
  for (const std::string& name : option.get_lnames()) {
    if (all_spellings || name == option.get_lnames().front()) names.push_back("--" + name);
  }
  return fmt::format("{}{}", fmt::join(names, ", "),
                     option.get_items_expected_min() > 0 ? " " + value_name(option) : "");
}

std::string usage_of(const CLI::App& verb) {
  std::string usage = "Usage: shardtune " + verb.get_name();
  for (const bool positional : {true, false}) {
    for (const CLI::Option* option : verb.get_options()) {
      if (option->get_positional() != positional || (!positional && !option->get_required())) continue;
      const std::string label = label_of(*option, /*all_spellings=*/false);
      usage +=
          " " + (label == "RECIPE..." ? option->get_required() ? "RECIPE [key=value...]" : "[RECIPE] [key=value...]"
                 : label == "OVERRIDES..." ? "[key=value...]"
                 : option->get_required()  ? label
                                           : "[" + label + "]");
    }
  }
  return wrap_words(usage + " [FLAGS]") + "\n";
}

std::string arguments_of(const CLI::App& verb, bool shows_all) {
  std::vector<std::pair<std::string, std::string>> sections = {{"Arguments", ""}, {"Flags", ""}};
  for (const CLI::Option* option : verb.get_options()) {
    const std::string& group = option->get_group();
    if (group.empty() || (group == kClusterFlags && !shows_all) || option == verb.get_help_ptr()) continue;
    const std::string heading = option->get_positional() ? "Arguments" : group == "OPTIONS" ? "Flags" : group;
    auto section = std::ranges::find(sections, heading, &std::pair<std::string, std::string>::first);
    if (section == sections.end()) section = sections.emplace(sections.end(), heading, "");
    const std::string usual = option->get_default_str();
    section->second += recipe::help_entry(label_of(*option, shows_all),
                                          option->get_description() + (usual.empty() ? "" : " (" + usual + ")"));
  }
  std::string text;
  for (const auto& [heading, entries] : sections) {
    if (!entries.empty()) text += fmt::format("\n{}:\n{}", heading, entries);
  }
  return text;
}

std::string verb_help(const CLI::App& verb, bool shows_all) {
  const VerbGuide guide = guide_to(verb.get_name());
  std::string text = wrap_words(verb.get_description(), "") + "\n\n" + usage_of(verb);
  if (!guide.examples.empty()) text += fmt::format("\nExamples:\n{}", guide.examples);
  if (!guide.keys.empty() && !shows_all)
    text += "\nCommon keys, with their defaults:\n" + recipe::brief_keys_help(guide.keys);
  text += arguments_of(verb, shows_all);
  if (!guide.keys.empty() && shows_all) text += "\n" + recipe::keys_help();
  const std::string footer = verb.get_footer();
  if (!footer.empty()) text += "\n";
  for (const std::string_view line : absl::StrSplit(footer, '\n', absl::SkipEmpty()))
    text += wrap_words(line, "") + "\n";
  return text;
}

}  // namespace

void set_up_help(CLI::App& app) {
  app.formatter_fn([](const CLI::App* shown, const std::string& /*name*/, CLI::AppFormatMode mode) {
    if (shown->get_parent() != nullptr)
      return verb_help(*shown, mode == CLI::AppFormatMode::All || shown->get_help_all_ptr() == nullptr);
    return fmt::format("{}\n\nUsage: shardtune VERB [ARGUMENTS]\n\n{}{}\n{}\n", shown->get_description(), kFirstSteps,
                       verbs_by_purpose(*shown),
                       "`shardtune VERB --help` describes a verb, and --version prints the version.");
  });
}

}  // namespace shardtune::cli

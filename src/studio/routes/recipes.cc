// What the form asks before there is a run.
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <mutex>

#include "base/error.h"
#include "data/read/data_file.h"
#include "data/text_tools.h"
#include "recipe/assignment.h"
#include "studio/http.h"
#include "studio/known_models.h"
#include "studio/routes/routes.h"
#include "studio/run_record.h"
#include "studio/run_request.h"

namespace shardtune::studio {
namespace {

// What a plan lets pass, since it can do without the data, but on which a run would stop at once.
void add_foreseen_errors(const recipe::Recipe& recipe, Json& errors) {
  const data::DataOptions& asked = recipe.data;
  for (const auto& [key, entries] : {std::pair{"data.train", asked.train}, {"data.validation", asked.validation}}) {
    for (const std::string& entry : entries) {
      // A name with one slash and no such folder may be a data set on the Hub.
      const fs::path folder = fs::path(entry).parent_path();
      const bool is_one_file = data::type_of(entry) && entry.find_first_of("*?[") == std::string::npos;
      if (is_one_file && (folder.empty() || is_there(folder)) && !is_there(entry))
        errors[key] = fmt::format("{} does not exist; choose a file from the list, or upload one", entry);
    }
  }
  const bool validates = asked.has_validation_files() || asked.validation_fraction > 0 || !asked.mix.empty();
  if (!validates && (!recipe.eval.best_metric().empty() || !recipe.eval.metrics.empty()))
    errors["data.validation"] = "finding the best step and scoring answers need held-out rows; give a share, as in 0.1";
}

Response check(Services& services, const Json& body) {
  RunRequest request(body, services.workspace);
  Json answer = {{"errors", Json::object()}, {"runs", Json::array()}};
  for (const auto& [key, refusal] : request.faults) answer["errors"][key] = refusal.what();
  for (const RunRecord& run : request.runs)
    add_foreseen_errors(recipe::read_recipe(std::nullopt, overrides_of(run.settings)), answer["errors"]);
  if (!answer["errors"].empty()) return Response::of(answer);
  const std::vector<fs::path> folders = services.runs.place(request.runs);
  for (size_t i = 0; i < folders.size(); ++i) {
    const RunRecord& run = request.runs[i];
    answer["runs"].push_back(
        {{"name", run.name}, {"settings", run.settings}, {"command", command_line(run.train_arguments(folders[i]))}});
  }
  return Response::of(answer);
}

Words plan_words(const Json& body, const Settings& settings) {
  const int64_t nproc = integer_field(body, "nproc", 1, kMostRanks).value_or(1);
  const int64_t replicas = integer_field(body, "replicas", 1, kMostReplicas).value_or(1);
  Words words = overrides_of(settings);
  words.insert(words.begin(), {"plan", "--json"});
  std::ranges::move(launch_flags(nproc, replicas), std::back_inserter(words));
  return words;
}

Response plan(const Services& services, const Request& request) {
  const Json body = request.json();
  refuse_other_fields(body, {"settings", "nproc", "replicas"});
  const Settings settings = settings_in(body);
  checked_recipe(settings, services.workspace);
  const Words words = plan_words(body, settings);
  try {
    return with_messages(services.program.run(words, request.is_abandoned));
  } catch (const Refusal& refusal) {
    throw Refusal(refusal.status(), refusal.what(), key_at_fault(refusal.what(), settings), refusal.code());
  }
}

Response plan_from_config(const Services& services, const Request& request) {
  const Json body = request.json();
  refuse_other_fields(body, {"settings", "nproc", "replicas"});
  Settings settings = settings_in(body);
  const std::string name = checked_recipe(settings, services.workspace).model;
  for (const char* key : {"data.train", "revision"}) {
    if (settings.contains(key)) refuse_field(key, "left out of a plan from the config alone");
  }
  const std::string folder = folder_with_config(name, hub_settings(services.program));
  settings["model"] = folder;
  const Words words = plan_words(body, settings);
  try {
    return with_messages(services.program.run(words, request.is_abandoned));
  } catch (const Refusal& refusal) {
    throw Refusal(refusal.status(), absl::StrReplaceAll(refusal.what(), {{folder, name}}), "", refusal.code());
  }
}

// A recipe may name a file of DeepSpeed's, or the folder of LLaMA-Factory's dataset_info.json, which is then read.
void check_named_files(const recipe::YamlNode& node, const Workspace& workspace) {
  for (const recipe::YamlNode* child : node.children) check_named_files(*child, workspace);
  if (node.kind != recipe::YamlNode::Kind::kMap) return;
  for (size_t i = 0; i + 1 < node.children.size(); i += 2) {
    const recipe::YamlNode& value = *node.children[i + 1];
    if (absl::AsciiStrToLower(node.children[i]->text).find("deepspeed") != std::string::npos) {
      if (value.kind == recipe::YamlNode::Kind::kList || value.text.find_first_of("$~") != std::string::npos)
        refuse_field("deepspeed", "one path in the workspace");
      workspace.require(value.text, "deepspeed");
    }
    if (node.children[i]->text == "dataset_dir") {
      if (value.kind == recipe::YamlNode::Kind::kList) refuse_field("dataset_dir", "one path in the workspace");
      workspace.require(fs::path(value.text) / "dataset_info.json", "dataset_dir");
    }
  }
}

Response import_recipe(const Services& services, const Request& request) {
  const Json body = request.json();
  refuse_other_fields(body, {"text", "name", "nproc"});
  const std::string text = text_field(body, "text");
  const std::string given_name = text_field(body, "name");
  const std::string name = given_name.empty() ? "the recipe" : given_name;
  const bool is_json = absl::AsciiStrToLower(name).ends_with(".json") || data::trimmed(text).starts_with('{');
  if (data::is_blank(text)) refuse_field("text", "a recipe, but is empty");
  check_named_files(recipe::YamlTree(text, name).root(), services.workspace);

  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const std::string file = fs::path(Workspace::kOwnFolder) / (is_json ? "imported.json" : "imported.yaml");
  File(file, File::Mode::kCreate).append(text);
  const Words words = {"convert", file, "--nproc",
                       std::to_string(integer_field(body, "nproc", 1, kMostRanks).value_or(1))};
  Program::Outcome outcome;
  try {
    // A recipe can ask for the value of any environment variable.
    outcome = services.program.run(words, request.is_abandoned, /*bare=*/true);
  } catch (const Refusal& refusal) {
    throw Refusal(refusal.status(), absl::StrReplaceAll(refusal.what(), {{file, name}}), "text");
  }
  for (std::string& message : outcome.messages) absl::StrReplaceAll({{file, name}}, &message);
  const recipe::YamlTree native(outcome.output, name);
  Settings settings = without_defaults(recipe::apply_assignments(recipe::read_assignments(native)));
  // Other tools' paths come out whole.
  const std::string root = services.workspace.root() / "";
  for (auto& [key, value] : settings) absl::StrReplaceAll({{root, ""}}, &value);
  return Response::of(Json{{"settings", settings}, {"messages", outcome.messages}});
}

}  // namespace

Response with_messages(const Program::Outcome& outcome) {
  Json answer = Json::parse(outcome.output);
  answer["messages"] = outcome.messages;
  return Response::of(answer);
}

void add_recipe_routes(Server& server, Services& services) {
  server.route("POST", "/api/check", [&](const Request& request) { return check(services, request.json()); });
  server.route("POST", "/api/plan", [&](const Request& request) { return plan(services, request); });
  server.route("POST", "/api/models/plan", [&](const Request& request) { return plan_from_config(services, request); });
  server.route("POST", "/api/import", [&](const Request& request) { return import_recipe(services, request); });
}

}  // namespace shardtune::studio

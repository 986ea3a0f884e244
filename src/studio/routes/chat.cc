// OpenAI's API for chats, and how other programs reach it.
#include "run/past_run.h"
#include "serve/openai_answer.h"
#include "studio/routes/routes.h"

namespace shardtune::studio {
namespace {

constexpr std::string_view kBase = ":base";

struct Model {
  Words arguments;
  std::string version;
};

// With the adapter that the run went on from, if there is one.
Words words_for_start(const RunState& run) {
  recipe::Recipe start{.model = run.setting("model")};
  if (run.setting("lora.init") != "none") start.lora.init = run.setting("lora.init");
  // A run from the command line may have been started in another folder.
  if (run.record.settings.empty() && run.step_of_weights > 0) start = run::PastRun(run.folder).recipe();
  Words words = {start.lora.init.empty() ? start.model : start.lora.init};
  if (!start.lora.init.empty()) words.push_back("model=" + start.model);
  if (words[0].starts_with('-')) words[0].insert(0, "./");
  if (!run.setting("revision").empty()) words.push_back("revision=" + run.setting("revision"));
  return words;
}

Model model_of(const RunState& run, bool is_base) {
  Model model;
  if (!is_base) {
    if (run.step_of_weights == 0) refuse_state(run, "it has no checkpoint to chat with yet");
    model = {{"./" / run.path},
             fmt::format("{} {} {}", run.step_of_weights, run.result.has_value(), run.record.created)};
  } else if (run.setting("train.from_scratch") == "true") {
    throw Refusal(Status::kBadInput, run.record.name + " started from random weights, so it has no base", "model");
  } else {
    model = {words_for_start(run)};
  }
  std::ranges::move(options_to_load(run), std::back_inserter(model.arguments));
  return model;
}

Model find_model(Runs& runs, const std::string& name) {
  const std::vector<RunState> states = runs.states();
  for (const bool is_base : {false, true}) {
    const std::string ending(is_base ? kBase : "");
    for (const RunState& run : states) {
      if (name == run.id + ending || name == run.record.name + ending) return model_of(run, is_base);
    }
  }
  throw Refusal(Status::kNotFound, fmt::format("no run is named '{}'; /v1/models lists those that can chat", name),
                "model");
}

Response list_models(Runs& runs) {
  Json models = Json::array();
  for (const RunState& run : runs.states()) {
    if (!run.can_chat()) continue;
    for (const std::string& id : {run.record.name, run.record.name + std::string(kBase)}) {
      if (id != run.record.name && run.setting("train.from_scratch") == "true") continue;
      models.push_back(serve::openai_model(id, static_cast<int64_t>(run.record.created)));
    }
  }
  return Response::of(Json{{"object", "list"}, {"data", models}});
}

Response complete(Services& services, const Request& request) {
  const auto asked = serve::OpenAiRequest::read(request.json(), serve::Endpoint::kChat);
  const Model model = find_model(services.runs, asked.model);
  const std::shared_ptr<ChatSessions::Answer> answer =
      services.sessions.ask(model.arguments, model.version, asked.wanted, request.is_abandoned);
  return serve::openai_answer(asked,
                              [answer, is_abandoned = request.is_abandoned] { return answer->next(is_abandoned); });
}

Response how_to_serve(const RunState& run, bool needs_token) {
  Words words = {"serve", fs::absolute(run.path), "--name=" + run.record.name};
  std::ranges::move(options_to_load(run), std::back_inserter(words));
  return Response::of(Json{{"model", run.record.name}, {"needs_token", needs_token}, {"command", command_line(words)}});
}

}  // namespace

void add_chat_routes(Server& server, Services& services) {
  server.route("GET", "/api/runs/:run/serving", [&](const Request& request) {
    return how_to_serve(services.runs.state(request.path_params.at("run")), services.needs_token);
  });
  server.route("GET", "/v1/models", [&](const Request& /*request*/) { return list_models(services.runs); });
  server.route("POST", "/v1/chat/completions", [&](const Request& request) { return complete(services, request); });
}

}  // namespace shardtune::studio

// The models that there are to choose from.
#include <algorithm>

#include "data/text_tools.h"
#include "hub/search.h"
#include "launch/free_space.h"
#include "studio/http.h"
#include "studio/known_models.h"
#include "studio/routes/routes.h"

namespace shardtune::studio {
namespace {

constexpr int kMostFound = 12;
constexpr size_t kLongestSearch = 200;

Response list_models(Services& services) {
  std::vector<fs::path> folders = services.workspace.contents().models;
  std::ranges::sort(folders);
  for (const RunState& run : services.runs.states()) {
    if (run.result && !run.is_lora()) folders.push_back(*run.result);
  }
  const hub::Settings settings = hub_settings(services.program);
  Json here = Json::array();
  for (const fs::path& folder : folders) here.push_back(describe_model_folder(folder, services.workspace));
  for (const Json& model : describe_cached_models(settings)) here.push_back(model);
  return Response::of(Json{{"models", here},
                           {"catalogue", describe_catalogue(settings)},
                           {"cache_free_bytes", launch::FileSystem::of(settings.cache).free_bytes}});
}

// What its list of files tells. Its config is for the planner to judge.
std::string obstacle_to(const hub::FoundModel& model) {
  if (!model.has_safetensors) return "it has no weights in the safetensors format";
  if (!model.has_tokenizer) return "it has no tokenizer in a format that shardtune reads";
  return "";
}

Response search_hub(const Services& services, const Request& request) {
  const auto given = request.query.find("q");
  const std::string words(given == request.query.end() ? std::string_view() : data::trimmed(given->second));
  if (words.empty() || words.size() > kLongestSearch) refuse_field("q", "a part of a model's name");
  Json found = Json::array();
  for (const hub::FoundModel& model : hub::search_models(hub_settings(services.program), words, kMostFound)) {
    found.push_back({{"name", model.id},
                     {"licence", text_or_null(model.licence)},
                     {"parameters", model.parameters ? Json(*model.parameters) : Json()},
                     {"gated", model.is_gated},
                     {"obstacle", text_or_null(obstacle_to(model))}});
  }
  return Response::of(Json{{"models", found}});
}

}  // namespace

void add_model_routes(Server& server, Services& services) {
  server.route("GET", "/api/models", [&](const Request& /*request*/) { return list_models(services); });
  server.route("GET", "/api/models/search", [&](const Request& request) { return search_hub(services, request); });
}

}  // namespace shardtune::studio

#include "hub/search.h"

#include "base/json.h"
#include "hub/client.h"
#include "hub/names.h"

namespace shardtune::hub {
namespace {

constexpr int64_t kLargestConfigBytes = 4 << 20;

void require_requests_allowed(const Settings& settings) {
  if (settings.offline_because.empty()) return;
  throw NotCached("the Hub cannot be asked while {} is set; choose a model that is here", settings.offline_because);
}

Json member_of(const Json& object, const char* key) { return object.is_object() ? object.value(key, Json()) : Json(); }

FoundModel found_in(const Json& entry) {
  FoundModel model{.id = text_field(entry, "id")};
  const Json card = member_of(entry, "cardData");
  model.licence = text_field(card, "license");
  if (const std::string own = text_field(card, "license_name"); model.licence == "other" && !own.empty())
    model.licence = own;
  if (const Json total = member_of(member_of(entry, "safetensors"), "total"); total.is_number_integer())
    model.parameters = total.get<int64_t>();
  // It is false, or says how access is granted.
  model.is_gated = !text_field(entry, "gated").empty();
  for (const Json& file : member_of(entry, "siblings")) {
    const std::string name = text_field(file, "rfilename");
    if (name == "model.safetensors" || name == "model.safetensors.index.json") model.has_safetensors = true;
    if (name == "tokenizer.json" || name == "vocab.json") model.has_tokenizer = true;
  }
  return model;
}

}  // namespace

std::vector<FoundModel> search_models(const Settings& settings, const std::string& words, int most) {
  require_requests_allowed(settings);
  Client client(settings);
  Request request{.url = fmt::format("{}/api/models?search={}&sort=downloads&limit={}", settings.endpoint,
                                     percent_encode(words), most),
                  .silence_timeout = settings.metadata_timeout};
  for (const char* fact : {"cardData", "gated", "safetensors", "siblings"})
    request.url += fmt::format("&expand={}", fact);
  Response response = client.exchange(request, Client::Patience::kOneTry);
  if (response.status == 401) {
    // A bad token need not hide the public models.
    request.anonymous = true;
    response = client.exchange(request, Client::Patience::kOneTry);
  }
  if (!response.ok()) throw Unreachable("the Hub cannot be searched: {}", client.describe_status(response));
  const Json entries = json_body(response);
  if (!entries.is_array()) throw Unreachable("{} answered, but not with models as a Hub does", origin_of(request.url));
  std::vector<FoundModel> models;
  for (const Json& entry : entries) {
    if (std::ssize(models) < most && is_repo_id(text_field(entry, "id"))) models.push_back(found_in(entry));
  }
  return models;
}

std::string read_model_config(const Settings& settings, const std::string& id) {
  require_repo_id(id);
  require_requests_allowed(settings);
  Client client(settings);
  const std::string commit = client.look_up(id, "main", Client::Patience::kOneTry).commit;
  const RemoteFile file = client.describe(id, commit, "config.json");
  if (file.size > kLargestConfigBytes)
    throw InputError("config.json of {} is too large to be one; name another model", id);
  std::string text;
  client.read(file, 0, [&](int64_t offset, std::string_view bytes) { text.replace(offset, std::string::npos, bytes); });
  return text;
}

}  // namespace shardtune::hub

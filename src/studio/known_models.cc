#include "studio/known_models.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "base/json.h"
#include "hub/cache.h"
#include "hub/names.h"
#include "hub/search.h"
#include "studio/http.h"
#include "studio/line_log.h"
#include "studio/page_files.h"

namespace shardtune::studio {
namespace {

constexpr int64_t kCardHeadBytes = 16 << 10;
constexpr double kConfigFreshSeconds = 600;

const Json& catalogue() {
  static const Json models = Json::parse(catalogue_files().front().contents);
  return models;
}

// Null if it has none of that name.
const Json* in_catalogue(const std::string& name) {
  for (const Json& model : catalogue()) {
    if (model.at("name") == name) return &model;
  }
  return nullptr;
}

std::optional<fs::path> cached_snapshot(const std::string& name, const hub::Settings& settings) {
  if (!hub::is_repo_id(name)) return std::nullopt;
  const hub::RepoCache cache(settings, name);
  const std::optional<std::string> commit = cache.find_commit("main");
  if (!commit || !cache.has(*commit, "config.json")) return std::nullopt;
  return cache.snapshot(*commit);
}

// A plan leaves a model's small files in the cache, so those do not tell.
bool is_downloaded(const std::string& name, const hub::Settings& settings) {
  const std::optional<fs::path> folder = cached_snapshot(name, settings);
  return folder && (is_there(*folder / "model.safetensors") || is_there(*folder / "model.safetensors.index.json"));
}

// From the metadata at the top of a model card.
Json licence_in(const fs::path& card) {
  constexpr std::string_view kKey = "license:";
  std::error_code unreadable;
  if (!fs::is_regular_file(card, unreadable) || access(card.c_str(), R_OK) != 0) return nullptr;
  const std::string text = read_range(File(card, File::Mode::kRead), 0, kCardHeadBytes);
  if (!text.starts_with("---")) return nullptr;
  for (const std::string_view line : absl::StrSplit(std::string_view(text).substr(0, text.find("\n---")), '\n')) {
    if (line.starts_with(kKey)) return text_or_null(std::string(absl::StripAsciiWhitespace(line.substr(kKey.size()))));
  }
  return nullptr;
}

}  // namespace

hub::Settings hub_settings(const Program& program) {
  hub::Settings settings = hub::Settings::from_environment();
  if (std::string token = program.hub_token(); !token.empty()) {
    settings.token = std::move(token);
    settings.token_source = "the studio";
  }
  return settings;
}

Json describe_catalogue(const hub::Settings& settings) {
  Json models = catalogue();
  for (Json& model : models) {
    model.erase("config");
    model["downloaded"] = is_downloaded(model.at("name"), settings);
  }
  return models;
}

Json describe_cached_models(const hub::Settings& settings) {
  constexpr std::string_view kPrefix = "models--";
  std::set<std::string> names;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(settings.cache, absent)) {
    std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    name.erase(0, kPrefix.size());
    if (const size_t at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
    names.insert(name);
  }
  Json models = Json::array();
  for (const std::string& name : names) {
    const std::optional<fs::path> folder = cached_snapshot(name, settings);
    if (!folder) continue;
    const Json* const known = in_catalogue(name);
    models.push_back({{"name", name},
                      {"source", "cache"},
                      {"licence", known != nullptr ? known->at("licence") : licence_in(*folder / "README.md")},
                      {"downloaded", is_downloaded(name, settings)}});
  }
  return models;
}

Json describe_model_folder(const fs::path& folder, const Workspace& workspace) {
  const fs::path card = folder / "README.md";
  const bool has_tokenizer = is_there(folder / "tokenizer.json") || is_there(folder / "vocab.json");
  return {{"name", folder.string()},
          {"source", "workspace"},
          {"licence", workspace.holds(card) ? licence_in(card) : Json()},
          {"downloaded", true},
          {"obstacle", has_tokenizer ? Json() : Json("it has no tokenizer, so it can learn only from token ids")}};
}

fs::path folder_with_config(const std::string& name, const hub::Settings& settings) {
  std::error_code absent;
  if (fs::is_directory(name, absent)) return name;
  hub::require_repo_id(name);
  if (std::optional<fs::path> snapshot = cached_snapshot(name, settings)) return *std::move(snapshot);

  fs::path folder = fs::path(Workspace::kOwnFolder) / "configs" / absl::StrReplaceAll(name, {{"/", "--"}});
  const fs::path file = folder / "config.json";
  // The form plans each model once for each method.
  if (seconds_now() - modified_at(file).value_or(0) < kConfigFreshSeconds) return folder;
  const Json* const known = in_catalogue(name);
  const std::string config = known != nullptr ? known->at("config").dump() : hub::read_model_config(settings, name);
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  create_folder(folder);
  write_file_atomically(file, config);
  return folder;
}

}  // namespace shardtune::studio

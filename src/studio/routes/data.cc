// Data files: listing, uploading and looking into them.
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "data/row_search.h"
#include "data/synthetic/sample_sets.h"
#include "data/text_tools.h"
#include "recipe/yaml_tree.h"
#include "studio/http.h"
#include "studio/routes/routes.h"

namespace shardtune::studio {
namespace {

constexpr int64_t kRowsShown = 20;
constexpr int64_t kMatchesCountedAhead = 1000;
constexpr size_t kLongestName = 200;
constexpr int64_t kPieceBytes = 1 << 20;
constexpr std::string_view kPartial = ".upload-";

Json describe(const fs::path& file) {
  return {{"path", file.string()}, {"bytes", size_of(file)}, {"modified", modified_at(file).value_or(0)}};
}

Response list(const Workspace& workspace) {
  std::vector<Json> files;
  for (const fs::path& file : workspace.contents().data_files) files.push_back(describe(file));
  std::ranges::stable_sort(files, std::greater(), [](const Json& file) { return file.at("modified").get<double>(); });
  return Response::of(Json{{"files", files}});
}

fs::path among_uploads(const std::string& name, const Workspace& workspace) {
  const auto is_odd = [](unsigned char c) { return c < ' ' || c == '\\'; };
  if (name.starts_with('.') || name.size() > kLongestName || std::ranges::any_of(name, is_odd) || !data::is_utf8(name))
    refuse_field("name", fmt::format("a plain file name of up to {} characters that starts with no dot", kLongestName));
  if (!data::type_of(name))
    throw InputError("{} is no data file; give {}. Other workbooks can be saved as .xlsx", name, data::kTypesInWords);
  workspace.require(Workspace::kUploads, "the folder for uploads");
  return fs::path(Workspace::kUploads) / name;
}

bool has_same_bytes(const File& one, const fs::path& path) {
  if (fs::is_symlink(path) || !fs::is_regular_file(path) || size_of(path) != one.size()) return false;
  const File other(path, File::Mode::kRead);
  for (int64_t start = 0; start < one.size(); start += kPieceBytes) {
    if (read_range(one, start, kPieceBytes) != read_range(other, start, kPieceBytes)) return false;
  }
  return true;
}

// A run needs its data to stay as it is, so nothing is ever replaced.
fs::path publish(const File& upload, const fs::path& wanted) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const std::string name = wanted.filename();
  const size_t dot = name.rfind('.', data::type_of(wanted.stem()) ? wanted.stem().native().size() - 1 : name.size());
  fs::path path = wanted;
  for (int number = 2; fs::exists(fs::symlink_status(path)); ++number) {
    if (has_same_bytes(upload, path)) return path;
    path.replace_filename(fmt::format("{}-{}{}", name.substr(0, dot), number, name.substr(dot)));
  }
  upload.sync();
  fs::rename(upload.path(), path);
  return path;
}

// A new file among the uploads, which appears once `write` has filled it.
fs::path add_file(const std::string& name, const Workspace& workspace, const std::function<void(const File&)>& write) {
  static std::atomic<int64_t> uploads;
  const fs::path wanted = among_uploads(name, workspace);
  create_private_folder(Workspace::kUploads);
  // The folder may be the user's own and open, so the file is private from its first moment.
  const fs::path staged = wanted.parent_path() / fmt::format("{}{}", kPartial, ++uploads);
  if (const int made = open(staged.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, S_IRUSR | S_IWUSR); made >= 0) close(made);
  const auto discard = [](const File* file) {
    unlink(file->path().c_str());
    delete file;
  };
  const std::unique_ptr<const File, decltype(discard)> partial(new File(staged, File::Mode::kCreate));
  write(*partial);
  if (partial->size() == 0) throw InputError("{} is empty; give a file with rows", name);
  return publish(*partial, wanted);
}

Response upload(const Services& services, const Request& request) {
  std::string name = request.path_params.at("name");
  // In a recipe these would make it a pattern or a list.
  std::ranges::replace_if(
      name, [](char c) { return std::string_view("*?[],").find(c) != std::string_view::npos; }, '_');
  return Response::of(describe(add_file(name, services.workspace, [&](const File& file) {
    request.read_body(services.options.max_upload_bytes,
                      "copy the file into the workspace, or start the studio with a larger --max-upload",
                      [&](std::string_view piece) { file.append(piece); });
  })));
}

Json settings_of_sample(const data::SampleSet& set) {
  Json settings = Json::object();
  for (const auto& [key, value] : set.settings) settings[key] = value;
  return settings;
}

Response list_sample_sets() {
  Json sets = Json::array();
  for (const data::SampleSet& set : data::sample_sets()) {
    sets.push_back({{"name", set.name},
                    {"title", set.title},
                    {"description", set.description},
                    {"task", set.task},
                    {"rows", set.rows},
                    {"settings", settings_of_sample(set)}});
  }
  return Response::of(Json{{"samples", sets}});
}

Response write_sample_set(const Workspace& workspace, const Request& request) {
  refuse_other_fields(request.json(), {});
  const data::SampleSet* set = data::find_sample_set(request.path_params.at("name"));
  if (set == nullptr) throw Refusal(Status::kNotFound, "there is no such sample data set; /api/samples lists them");
  Json entry = describe(
      add_file(fmt::format("sample-{}.csv", set->name), workspace, [&](const File& file) { file.append(set->csv()); }));
  entry["settings"] = settings_of_sample(*set);
  entry["settings"]["data.train"] = entry.at("path");
  return Response::of(entry);
}

// Those of a studio that was killed.
void discard_partial_uploads() {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(Workspace::kUploads, absent)) {
    if (entry.path().filename().native().starts_with(kPartial)) fs::remove(entry, absent);
  }
}

bool reads(const RunState& run, const fs::path& file) {
  for (const char* key : {"data.train", "data.validation"}) {
    if (run.setting(key).empty()) continue;
    recipe::Recipe recipe;
    recipe::assign(recipe, fmt::format("{}={}", key, run.setting(key)));
    for (const Words& entries : {recipe.data.train, recipe.data.validation}) {
      for (const std::string& entry : entries) {
        const fs::path pattern = (fs::current_path() / entry / "").lexically_normal().parent_path();
        if (fnmatch(pattern.c_str(), fs::absolute(file).c_str(), FNM_LEADING_DIR) == 0 || pattern == fs::absolute(file))
          return true;
      }
    }
  }
  return false;
}

Response remove_upload(Services& services, const std::string& name) {
  const fs::path file = among_uploads(name, services.workspace);
  const auto held = services.runs.hold();
  for (const RunState& run : services.runs.states()) {
    if ((run.is_alive() || run.status == RunStatus::kQueued) && reads(run, file))
      refuse_state(run, "it needs this file");
  }
  if (!fs::remove(file)) throw Refusal(Status::kNotFound, fmt::format("there is no {}", file.string()));
  return Response::of(Json::object());
}

int64_t offset_in(const Json& body) {
  return integer_field(body, "offset", 0, std::numeric_limits<int32_t>::max()).value_or(0);
}

// What data.train names, with the studio's token.
std::vector<data::Part> parts_in(const Json& body, const Services& services) {
  const data::DataOptions options = checked_recipe(settings_in(body), services.workspace).data;
  if (options.train.empty()) refuse_field("data.train", "a file");
  std::vector<data::Part> parts = data::training_parts(options);
  for (data::Part& part : parts) part.source.hub_token = services.program.hub_token();
  return parts;
}

Response columns(const Services& services, const Json& body) {
  refuse_other_fields(body, {"settings"});
  const data::FoundRows found = data::first_rows(parts_in(body, services).front(), kRowsShown);
  return Response::of(Json{{"columns", found.columns}, {"rows", found.rows}, {"notes", found.notes}});
}

Response matching_rows(const Services& services, const Request& request) {
  const Json body = request.json();
  refuse_other_fields(body, {"settings", "search", "offset"});
  const data::RowQuery query{.words = text_field(body, "search"),
                             .offset = offset_in(body),
                             .limit = kRowsShown,
                             .count_beyond = kMatchesCountedAhead,
                             .is_abandoned = request.is_abandoned};
  const data::FoundRows found = data::search_rows(parts_in(body, services), query);
  return Response::of(Json{{"columns", found.columns},
                           {"rows", found.rows},
                           {"places", found.places},
                           {"notes", found.notes},
                           {"total", found.total},
                           {"has_more", found.has_more}});
}

Response splits(const Services& services, const Json& body) {
  refuse_other_fields(body, {"settings"});
  const data::Offer offer = parts_in(body, services).front().source.offer();
  return Response::of(Json{{"on_hub", offer.is_on_hub},
                           {"subsets", offer.subsets},
                           {"subset", text_or_null(offer.subset)},
                           {"splits", offer.splits}});
}

// Each with its own keys, as the settings that would read it alone.
Response mix_sources(const Services& services, const Json& body) {
  refuse_other_fields(body, {"settings"});
  const data::DataOptions options = checked_recipe(settings_in(body), services.workspace).data;
  Json sources = Json::array();
  for (size_t i = 0; i < options.train.size(); ++i) {
    Json& source = sources.emplace_back(Json{{"path", options.train[i]}, {"weight", 1}, {"keys", Json::object()}});
    if (options.mix.empty()) continue;
    source["weight"] = options.mix[i].weight;
    const recipe::YamlTree entry(options.mix[i].text, "data.train");
    const std::vector<const recipe::YamlNode*>& nodes = entry.root().children;
    for (size_t k = 0; k + 1 < nodes.size(); k += 2) {
      if (nodes[k]->text == "path" || nodes[k]->text == "weight") continue;
      const recipe::YamlNode& value = *nodes[k + 1];
      Json& given = source["keys"][nodes[k]->text] =
          value.kind == recipe::YamlNode::Kind::kList ? Json::array() : Json(value.text);
      for (const recipe::YamlNode* item : value.children) given.push_back(item->text);
    }
  }
  return Response::of(Json{{"sources", sources}});
}

Response samples(const Services& services, const Request& request) {
  const Json body = request.json();
  refuse_other_fields(body, {"settings", "offset"});
  const Settings settings = settings_in(body);
  checked_recipe(settings, services.workspace);
  Words words = overrides_of(settings);
  words.insert(words.begin(), {"data", "--report", "--offset", std::to_string(offset_in(body))});
  return with_messages(services.program.run(words, request.is_abandoned));
}

}  // namespace

void add_data_routes(Server& server, Services& services) {
  discard_partial_uploads();
  server.route("GET", "/api/files", [&](const Request& /*request*/) { return list(services.workspace); });
  server.route("PUT", "/api/files/:name", [&](const Request& request) { return upload(services, request); });
  server.route("DELETE", "/api/files/:name",
               [&](const Request& request) { return remove_upload(services, request.path_params.at("name")); });
  server.route("POST", "/api/data/columns", [&](const Request& request) { return columns(services, request.json()); });
  server.route("GET", "/api/samples", [](const Request& /*request*/) { return list_sample_sets(); });
  server.route("POST", "/api/samples/:name",
               [&](const Request& request) { return write_sample_set(services.workspace, request); });
  server.route("POST", "/api/data/rows", [&](const Request& request) { return matching_rows(services, request); });
  server.route("POST", "/api/data/splits", [&](const Request& request) { return splits(services, request.json()); });
  server.route("POST", "/api/data/sources",
               [&](const Request& request) { return mix_sources(services, request.json()); });
  server.route("POST", "/api/data/samples", [&](const Request& request) { return samples(services, request); });
}

}  // namespace shardtune::studio

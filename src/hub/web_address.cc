#include "hub/web_address.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/spelling.h"
#include "hub/http.h"
#include "hub/names.h"

namespace shardtune::hub {
namespace {

// HOST/[datasets/]OWNER/NAME[/VIEW[/REVISION[/PATH]]]
struct HubPage {
  std::string address;  // Without its query, which may hold a secret.
  std::string section;  // "models", "datasets", "spaces", or another part of the site.
  std::string id;
  std::string view;  // The tab, as in "tree".
  std::string revision;
  std::vector<std::string> path;
};

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

bool shows_file(std::string_view view) { return is_among(view, {"blob", "resolve", "raw", "blame"}); }
bool has_revision(std::string_view view) { return shows_file(view) || is_among(view, {"tree", "commit", "commits"}); }

std::string_view without_scheme(std::string_view address) {
  for (const std::string_view scheme : {"https://", "http://"}) {
    if (absl::StartsWithIgnoreCase(address, scheme)) address.remove_prefix(scheme.size());
  }
  return address;
}

std::optional<std::string_view> path_on_hub(std::string_view address) {
  if (address.starts_with("hf://")) return address.substr(address.find('/'));
  address = without_scheme(address);
  std::string endpoint(without_scheme(environment_variable("HF_ENDPOINT").value_or("")));
  while (endpoint.ends_with('/')) endpoint.pop_back();
  for (const std::string_view host : {endpoint.c_str(), "huggingface.co", "www.huggingface.co", "hf.co"}) {
    if (host.empty() || !absl::StartsWithIgnoreCase(address, host)) continue;
    if (address.size() == host.size() || address[host.size()] == '/') return address.substr(host.size());
  }
  return std::nullopt;
}

std::string_view without_query(std::string_view address) { return address.substr(0, address.find_first_of("?#")); }

std::optional<HubPage> hub_page(std::string_view text) {
  HubPage page{.address = std::string(without_query(text)), .section = "models"};
  const std::optional<std::string_view> path = path_on_hub(page.address);
  if (std::error_code unreadable; !path || fs::exists(text, unreadable)) return std::nullopt;
  std::vector<std::string>& rest = page.path = absl::StrSplit(*path, '/', absl::SkipEmpty());
  const auto next = [&] { return rest.empty() ? "" : rest.front(); };
  const auto take = [&] {
    std::string part = next();
    if (!rest.empty()) rest.erase(rest.begin());
    return percent_decode(part);
  };
  if (is_among(next(), {"models", "datasets", "spaces", "collections", "papers", "docs", "blog", "settings", "api"}))
    page.section = take();
  page.id = take();
  // The oldest models, such as gpt2, have no owner.
  if (!rest.empty() && !has_revision(next())) page.id += "/" + take();
  if (page.id.ends_with(".git")) page.id.resize(page.id.rfind('.'));
  if (const size_t at = page.id.find('@'); at != std::string::npos) {
    page.revision = page.id.substr(at + 1);
    page.id.resize(at);
    return page;
  }
  page.view = take();
  if (!has_revision(page.view)) return page;
  page.revision = take();
  // As in refs/pr/1.
  for (int part = 0; part < 2 && (page.revision == "refs" || part > 0); ++part) page.revision += "/" + take();
  return page;
}

}  // namespace

ModelName without_web_address(const std::string& name, const std::string& revision) {
  const std::optional<HubPage> page = hub_page(name);
  if (std::error_code unreadable; !page && is_url(name) && !fs::exists(name, unreadable)) {
    throw InputError("{} is not on the Hub; download the model and name its folder, or for a mirror set HF_ENDPOINT",
                     without_query(name));
  }
  if (!page) return {name, revision};
  if (page->section == "datasets") {
    throw InputError("{} is a data set, not a model; to train on it, write {}", page->address,
                     shell_quote("data.train=" + page->id));
  }
  if (page->section == "spaces")
    throw InputError("{} is a Space, not a model; name the model that it runs, as in owner/name", page->address);
  const bool is_other_page = !has_revision(page->view) && !page->path.empty();
  if (page->section != "models" || !is_repo_id(page->id) || is_other_page)
    throw InputError("{} is not a model's page; give the address of one, or a Hub id as in owner/name", page->address);
  // The model at the repository's top may be another than the one in that folder.
  if (page->path.size() > (shows_file(page->view) ? 1 : 0)) {
    throw InputError(
        "{0} is in a folder of {1}, and only a model at the top is read; name {1}, or fetch it with `shardtune "
        "download {1} --output-dir FOLDER` and name the folder inside",
        page->address, page->id);
  }
  if (page->revision.empty() || page->revision == "main") return {page->id, revision};
  if (revision == "main" || revision == page->revision) return {page->id, page->revision};
  throw InputError("{} is of the revision {}, but {} is asked for too; leave out one", page->address, page->revision,
                   revision);
}

std::optional<std::string> data_set_at(std::string_view entry) {
  const std::optional<HubPage> page = entry.starts_with("hf://") ? std::nullopt : hub_page(entry);
  if (!page) return std::nullopt;
  const std::vector<std::string>& path = page->path;
  if (page->section == "datasets" && page->view == "viewer" && !path.empty()) {
    throw InputError("{} shows one part of a data set; name {} with {}{}", page->address, page->id,
                     shell_quote("data.subset=" + percent_decode(path.front())),
                     path.size() > 1 ? " " + shell_quote("data.split=" + percent_decode(path[1])) : "");
  }
  const bool is_other_page = !has_revision(page->view) && !path.empty();
  if (page->section != "datasets" || !is_repo_id(page->id) || is_other_page) {
    throw InputError("{} is not a data set's page, which has /datasets/ before owner/name; give one, or a file",
                     page->address);
  }
  return fmt::format("hf://datasets/{}{}{}{}{}", page->id, page->revision.empty() ? "" : "@",
                     percent_encode(page->revision), path.empty() ? "" : "/",
                     percent_decode(fmt::format("{}", fmt::join(path, "/"))));
}

}  // namespace shardtune::hub

// What there is to know about the studio and its machine.
#include <absl/strings/ascii.h>
#include <unistd.h>

#include <algorithm>

#include "hub/settings.h"
#include "launch/free_space.h"
#include "launch/launcher.h"
#include "studio/http.h"
#include "studio/routes/routes.h"

namespace shardtune::studio {
namespace {

// It may have a name and a password in it.
std::string without_login(std::string url) {
  const size_t host = url.find("//") + 2;
  const size_t at = url.rfind('@');
  return at == std::string::npos || at < host ? url : url.erase(host, at + 1 - host);
}

Response about(const Services& services) {
  return Response::of(Json{{"version", services.options.version},
                           {"workspace", services.workspace.root().string()},
                           {"max_upload_bytes", services.options.max_upload_bytes},
                           {"cores", launch::threads_per_rank(1)},
                           {"memory_bytes", sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)},
                           {"free_disk_bytes", launch::FileSystem::of(services.workspace.root()).free_bytes},
                           {"hub", without_login(hub::Settings::from_environment().endpoint)},
                           {"hub_token", services.program.hub_token_source()}});
}

Response set_hub_token(Services& services, const Json& body) {
  refuse_other_fields(body, {"token"});
  const std::string token(absl::StripAsciiWhitespace(text_field(body, "token")));
  if (!std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; }))
    refuse_field("token", "letters, digits and signs with no space, as the Hub's settings show it");
  services.program.set_hub_token(token);
  return about(services);
}

}  // namespace

void add_about_routes(Server& server, Services& services) {
  server.route("GET", "/api/studio", [&](const Request& /*request*/) { return about(services); });
  server.route("PUT", "/api/hub-token",
               [&](const Request& request) { return set_hub_token(services, request.json()); });
  server.route("GET", "/api/schema", [](const Request& /*request*/) { return Response::of(describe_schema()); });
}

}  // namespace shardtune::studio

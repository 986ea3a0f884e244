#include <map>

#include "studio/page_files.h"
#include "studio/routes/routes.h"

namespace shardtune::studio {
namespace {

// Each page opens with its title.
Response list_manual() {
  constexpr std::string_view kOpening = "<h1>";
  Json pages = Json::array();
  for (const PageFile& file : manual_files()) {
    const std::string_view heading = file.contents.substr(0, file.contents.find("</h1>"));
    pages.push_back({{"name", fs::path(file.path).stem().string()}, {"title", heading.substr(kOpening.size())}});
  }
  return Response::of(Json{{"pages", pages}});
}

Response manual_page(const Request& request) {
  const std::string& name = request.path_params.at("page");
  for (const PageFile& file : manual_files()) {
    if (fs::path(file.path).stem() == name) return Response::of(Json{{"html", file.contents}});
  }
  throw Refusal(Status::kNotFound, "the manual has no page " + name);
}

}  // namespace

void add_page_routes(Server& server) {
  const std::map<std::string, std::string> types = {{".html", "text/html; charset=utf-8"},
                                                    {".css", "text/css; charset=utf-8"},
                                                    {".js", "text/javascript; charset=utf-8"},
                                                    {".svg", "image/svg+xml"}};
  for (const PageFile& file : page_files()) {
    const Handler send = [type = types.at(fs::path(file.path).extension()), file](const Request& /*request*/) {
      return Response{.type = type, .body = std::string(file.contents)};
    };
    server.route("GET", "/" + std::string(file.path), send);
    if (file.path == "index.html") server.route("GET", "/", send);
  }
  server.route("GET", "/api/manual/:page", manual_page);
  server.route("GET", "/api/manual", [](const Request& /*request*/) { return list_manual(); });
}

}  // namespace shardtune::studio

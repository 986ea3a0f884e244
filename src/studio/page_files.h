#pragma once

#include <span>
#include <string_view>

namespace shardtune::studio {

struct PageFile {
  std::string_view path;
  std::string_view contents;
};

// embed.cmake writes their definitions.
std::span<const PageFile> page_files();       // Below web/.
std::span<const PageFile> manual_files();     // Each page of docs/ as a fragment of HTML, as in manual/hub.html.
std::span<const PageFile> catalogue_files();  // catalogue.json alone.

}  // namespace shardtune::studio

#pragma once

#include <span>
#include <string_view>

namespace shardtune::studio {

struct PageFile {
  std::string_view path;  // Below web/.
  std::string_view contents;
};

// embed.cmake writes its definition.
std::span<const PageFile> page_files();

}  // namespace shardtune::studio

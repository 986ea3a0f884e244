#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// Lists as an override has them: [a, "b, c"]. Inside quotes, a quote is written twice.
namespace shardtune::recipe {

// `inside` is what lies between the brackets. Without `heeds_quotes`, every comma ends an item.
std::vector<std::string> split_list(std::string_view inside, bool heeds_quotes);

// Quotes only the items that would not come back whole otherwise.
std::string list_text(std::span<const std::string> items, std::string_view separator = ",");

}  // namespace shardtune::recipe

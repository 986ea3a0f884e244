#pragma once

#include <span>
#include <string>
#include <string_view>

// The pieces of the text of --help.
namespace shardtune::recipe {

// A label, and beside or below it a text that is wrapped in its own column.
std::string help_entry(std::string_view label, std::string_view text);

// A line for each of these keys, with its default and the gist of its meaning.
std::string brief_keys_help(std::span<const std::string_view> names);

}  // namespace shardtune::recipe

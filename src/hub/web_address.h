#pragma once

#include <optional>
#include <string>
#include <string_view>

// Addresses of the Hub's pages, as people paste them from a browser: on huggingface.co, hf.co or HF_ENDPOINT, with or
// without a scheme. They only name a repository. It is fetched from HF_ENDPOINT, like any other.
namespace shardtune::hub {

struct ModelName {
  std::string name;  // A folder or a Hub id.
  std::string revision;
};

// The id and revision in a model's address. Any other name comes back as it is. Throws InputError for the address of
// something else, and for one that contradicts `revision`.
ModelName without_web_address(const std::string& name, const std::string& revision);

// A data set's address as hf://datasets/owner/name@revision/path, or nothing if `entry` is no address of the Hub.
// Throws InputError for the address of something else.
std::optional<std::string> data_set_at(std::string_view entry);

}  // namespace shardtune::hub

#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardtune::recipe {

// The recipe's `report` section. An empty text leaves the choice to the tracker's own variables.
struct ReportOptions {
  std::vector<std::string> to;
  std::string project;
  std::string name;
  std::string mlflow_url;
  std::string wandb_entity;
  bool wandb_offline = false;
};

// Whether it can be report.mlflow_url: an http or https address with nothing in it that may be a secret.
bool is_plain_address(std::string_view url);

}  // namespace shardtune::recipe

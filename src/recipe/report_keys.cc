#include "hub/http.h"
#include "recipe/key_tables.h"

namespace shardtune::recipe {
namespace {

void check_report_options(const ReportOptions& options) {
  for (const std::string& tracker : options.to) {
    if (tracker == "wandb" || tracker == "mlflow") continue;
    throw InputError("report.to has '{}', but takes wandb, mlflow, or both as [wandb,mlflow]{}", tracker,
                     tracker == "tensorboard" ? "; every run writes TensorBoard's events" : "");
  }
  if (options.mlflow_url.empty() || is_plain_address(options.mlflow_url)) return;
  throw InputError(
      "report.mlflow_url must be an address such as http://localhost:5000, without a password or a query, which the "
      "run would store; MLFLOW_TRACKING_URI may have a password");
}

// As soon as it is read, so that no verb prints or stores such a value.
Key checked_report_key(Key key) {
  key.set = [set = key.set](Recipe& recipe, const Setting& setting) {
    set(recipe, setting);
    check_report_options(recipe.report);
  };
  return key;
}

}  // namespace

bool is_plain_address(std::string_view url) {
  return url.find("://") != std::string_view::npos && url.find_first_of("@?#") == std::string_view::npos &&
         !hub::origin_of(std::string(url)).empty();
}

std::vector<Key> report_keys() {
  return {
      checked_report_key(key("report.to", in(&ReportOptions::to),
                             "The trackers that get the run's settings and curves, from wandb and mlflow.")
                             .unset_by("none")
                             .special({"wandb", "mlflow"})
                             .may_change()
                             .known_as({"report_to", "use_wandb", "use_mlflow"})),
      key("report.project", in(&ReportOptions::project),
          "W&B's project and MLflow's experiment. auto is WANDB_PROJECT or else shardtune, and MLFLOW_EXPERIMENT_NAME "
          "or else Default.")
          .unset_by("auto")
          .may_change()
          .known_as({"wandb_project", "mlflow_experiment_name"}),
      key("report.name", in(&ReportOptions::name),
          "The run's name in the trackers. auto is that of its folder, or WANDB_NAME.")
          .unset_by("auto")
          .may_change()
          .known_as({"run_name"}),
      checked_report_key(key("report.mlflow_url", in(&ReportOptions::mlflow_url),
                             "MLflow's tracking server, as in http://localhost:5000. auto is MLFLOW_TRACKING_URI.")
                             .unset_by("auto")
                             .may_change()
                             .known_as({"mlflow_tracking_uri"})),
      key("report.wandb_entity", in(&ReportOptions::wandb_entity),
          "The user or team that owns W&B's project. auto is WANDB_ENTITY, or else your default.")
          .unset_by("auto")
          .may_change(),
      key("report.wandb_offline", in(&ReportOptions::wandb_offline),
          "Whether W&B's record is only written to disk, for `wandb sync`, whatever WANDB_MODE says.")
          .may_change(),
  };
}

}  // namespace shardtune::recipe

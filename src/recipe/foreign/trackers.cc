#include "recipe/foreign/trackers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace shardtune::recipe::foreign {
namespace {

constexpr const char* kOnlyLocalLogs = "every step goes to metrics.jsonl and TensorBoard";
constexpr const char* kOtherService = "nothing is sent there; report.to takes wandb and mlflow";

// One key has all of report.to, while several may each switch a tracker on.
void switch_on(const std::map<std::string, std::vector<Value*>>& switches) {
  Texts trackers;
  for (const auto& [tracker, values] : switches) {
    if (!values.empty()) trackers.push_back(tracker);
  }
  for (const auto& [tracker, values] : switches) {
    for (Value* value : values) value->to("report.to", trackers);
  }
}

void name_as(Value& value, const std::string& key) {
  if (value.texts().size() == 1) value.to(key, value.text());
}

void translate_mlflow_address(Value& uri) {
  if (!uri.is_set()) return;
  if (is_plain_address(uri.entry().text())) {
    name_as(uri, "report.mlflow_url");
  } else {
    uri.differs("it is not used; set MLFLOW_TRACKING_URI to an http or https address, which may have a password");
  }
}

// The record must not leave this host if the recipe says so.
void translate_wandb_mode(Value& mode) {
  if (mode.is_among("offline dryrun")) mode.to("report.wandb_offline", "true");
}

}  // namespace

void translate_trainer_trackers(Translation& keys) {
  std::map<std::string, std::vector<Value*>> switches;
  Value& list = keys("report_to");
  Texts others;
  for (const std::string& name : list.is_off() ? Texts() : list.texts()) {
    if (name == "wandb" || name == "mlflow") {
      switches[name].push_back(&list);
    } else if (name != "none" && name != "tensorboard") {
      others.push_back(name);
    }
  }
  if (!others.empty()) list.differs(fmt::format("{}: {}", fmt::join(others, ", "), kOtherService));
  // In Axolotl, naming a project is enough.
  for (const auto& [tracker, path] : {std::pair{"wandb", "use_wandb"},
                                      {"wandb", "wandb_project"},
                                      {"mlflow", "use_mlflow"},
                                      {"mlflow", "mlflow_experiment_name"}}) {
    if (!keys(path).is_off()) switches[tracker].push_back(&keys(path));
  }
  if (keys("wandb_mode").is("disabled")) switches.erase("wandb");
  switch_on(switches);

  // Among keys for the same thing, the later ones here win.
  if (!switches.empty()) name_as(keys("run_name"), "report.name");
  if (switches.contains("mlflow")) {
    name_as(keys("mlflow_experiment_name"), "report.project");
    name_as(keys("mlflow_run_name"), "report.name");
    translate_mlflow_address(keys("mlflow_tracking_uri"));
  }
  if (switches.contains("wandb")) {
    name_as(keys("wandb_project"), "report.project");
    name_as(keys("wandb_name"), "report.name");
    name_as(keys("wandb_entity"), "report.wandb_entity");
    translate_wandb_mode(keys("wandb_mode"));
    if (Value& id = keys("wandb_run_id"); id.is_set()) id.differs("the run gets its own id, or that in WANDB_RUN_ID");
  }
  for (Value* value : keys.rest_among("wandb_watch wandb_log_model hf_mlflow_log_artifacts")) {
    if (!switches.empty() && !value->is_off()) value->differs("a tracker gets only the settings and the curves");
  }
  for (Value* value : keys.rest_among("use_comet use_swanlab use_trackio")) {
    if (!value->is_off()) value->differs(kOtherService);
  }
  for (Value* value : keys.rest_among("report_to run_name use_wandb use_mlflow use_comet use_swanlab use_trackio "
                                      "wandb_* mlflow_* hf_mlflow_* comet_* swanlab_* trackio_* logging_* log_*"))
    value->no_effect(kOnlyLocalLogs);
}

void translate_torchtune_tracker(Translation& keys, const std::string& logger) {
  Value& component = keys("metric_logger._component_");
  if (logger == "WandBLogger" && !keys("metric_logger.mode").is("disabled")) {
    component.to("report.to", "wandb");
    name_as(keys("metric_logger.project", "torchtune"), "report.project");
    name_as(keys("metric_logger.name"), "report.name");
    name_as(keys("metric_logger.entity"), "report.wandb_entity");
    translate_wandb_mode(keys("metric_logger.mode"));
    if (Value& group = keys("metric_logger.group"); group.is_set()) group.differs("set WANDB_RUN_GROUP instead");
  } else if (logger == "MLFlowLogger") {
    component.to("report.to", "mlflow");
    name_as(keys("metric_logger.experiment_name"), "report.project");
    name_as(keys("metric_logger.run_name"), "report.name");
    translate_mlflow_address(keys("metric_logger.tracking_uri"));
    if (Value& id = keys("metric_logger.run_id"); id.is_set()) id.differs("set MLFLOW_RUN_ID instead");
  } else if (logger == "CometLogger") {
    component.differs(kOtherService);
  }
  keys.no_effect({"metric_logger", "log_every_n_steps", "log_peak_memory_stats", "log_level"}, kOnlyLocalLogs);
}

void translate_h2o_tracker(Translation& keys) {
  if (Value& logger = keys("logging.logger"); logger.is("W&B")) {
    logger.to("report.to", "wandb");
    name_as(keys("logging.wandb_project"), "report.project");
    name_as(keys("logging.wandb_entity"), "report.wandb_entity");
    name_as(keys("experiment_name"), "report.name");
  } else if (logger.is_set()) {
    logger.differs(kOtherService);
  }
  keys.no_effect({"logging"}, kOnlyLocalLogs);
  keys.no_effect({"experiment_name"}, "a run is known by its folder");
}

// It comes last, and adds to the trackers of the recipe that names DeepSpeed's file.
void translate_deepspeed_tracker(Translation& keys) {
  Value& enabled = keys("deepspeed.wandb.enabled");
  if (enabled.is_off() || enabled.is("auto")) return;
  Texts trackers = {"wandb"};
  for (Value* value : keys.all("")) {
    if (std::ranges::count(value->assigned("report.to"), "mlflow") > 0) trackers = {"mlflow", "wandb"};
  }
  enabled.to("report.to", trackers);
  name_as(keys("deepspeed.wandb.project", "deepspeed"), "report.project");
  name_as(keys("deepspeed.wandb.team"), "report.wandb_entity");
  if (Value& group = keys("deepspeed.wandb.group"); group.is_set()) group.differs("set WANDB_RUN_GROUP instead");
}

}  // namespace shardtune::recipe::foreign

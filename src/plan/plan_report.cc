#include "plan/plan_report.h"

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "data/sources/mix.h"
#include "hub/errors.h"
#include "launch/launcher.h"
#include "ops/tuned/vector_instructions.h"
#include "plan/automatic_settings.h"
#include "plan/objective_settings.h"
#include "plan/timing/run_work.h"
#include "plan/training_inputs.h"
#include "recipe/any_length.h"

namespace shardtune::planning {
namespace {

constexpr std::array kPurposeNames = {"weights",     "gradients", "optimizer", "transfers",
                                      "activations", "workspace", "cache",     "held"};

std::string value_of(const recipe::Recipe& recipe, std::string_view key) {
  const std::vector<recipe::KeyValue> all = recipe::key_values(recipe);
  return std::ranges::find(all, key, &recipe::KeyValue::key)->value;
}

bool can_read_data(const recipe::Recipe& recipe, const ModelSettings& settings) {
  if (recipe.data.train.empty()) return false;
  std::vector<data::DataFile> files;
  const data::Source source = data::Source::of_training(recipe.data);
  try {
    for (const data::Part& part : data::training_parts(recipe.data)) files = part.source.files(/*may_download=*/false);
  } catch (const hub::NotCached&) {
    log::warn("data.train: {} is not downloaded; the data verb does that", source.name());
    return false;
  } catch (const InputError& error) {
    log::warn("data.train: {}", error.what());
    return false;
  }
  if (load_format(settings.source, recipe).has_tokenizer()) return true;
  // Only token ids can be read without one.
  std::string start(4096, '\0');
  const File file(files.front().path, File::Mode::kRead);
  start.resize(std::min<int64_t>(file.size(), std::ssize(start)));
  file.read_at(0, std::as_writable_bytes(std::span(start)));
  return start.find("_ids") != std::string::npos || recipe.data.format == data::Format::kTokens;
}

// The files' headers know the weights' types better than config.json, if they are at hand.
model::Architecture describe_model(const ModelSettings& settings, const recipe::Recipe& recipe) {
  const fs::path& folder = settings.source.folder();
  if (recipe.train.from_scratch || fs::exists(folder / "model.safetensors")) {
    return ModelFiles::open(settings, recipe, /*training=*/true).architecture;
  }
  return settings.describe();
}

Training with_second_model(Training training, const ModelSettings& settings, const model::Architecture& model) {
  const std::shared_ptr<SecondModel> second = SecondModel::describe(as_recipe(training), settings, model);
  if (second && fs::exists(second->settings.source.folder() / "model.safetensors")) second->open_weights();
  training.second = second;
  return training;
}

Training assume_longest_samples(const recipe::Recipe& request, const ModelSettings& settings) {
  Task task = task_for(request, settings);
  if (request.data.length_limit() == recipe::kAnyLength) task.data.max_length.reset();
  task.data.max_length = task.data.piece_length();
  log::summary("with no data or no tokenizer to go by, every sample counts as data.max_length, {} tokens",
               format_count(task.data.length_limit()));
  // Only the data could tell how many classes a new head has, and it is too small for that to matter.
  const bool has_new_classes = task.data.classes.empty() && task.data.task == data::Task::kClass;
  const std::vector<std::string> classes = has_new_classes ? std::vector<std::string>{"0", "1"} : task.data.classes;
  return Training::of(request, with_head(task, classes), resolve_arithmetic(request, /*training=*/true),
                      {.batch = request.train.batch.value_or(kUsualBatch)});
}

std::string describe_sampling(const Forecast& forecast) {
  const shard::StoreOptions& store = forecast.plan.engine.store;
  const bool holds = forecast.footprint.holds_round;
  const char* const fetched = store.offload == shard::Offload::kNone ? "gathered" : "read";
  const char* const packed = forecast.plan.engine.decoder.int8 ? " in int8" : " and packed";
  return fmt::format("{} at once on each rank, with the weights {}{}",
                     counted(forecast.footprint.sampled_at_once, "text"),
                     holds ? "held" : fmt::format("{} for each token", fetched), store.keeps_packed ? packed : "");
}

Forecast with_work_counted(const recipe::Recipe& request, const Job& job, const TrainingInputs* inputs = nullptr) {
  Forecast forecast = choose_layout(request, job);
  forecast.work = std::make_shared<timing::RunWork>(timing::RunWork::of(request, forecast, job, inputs));
  return forecast;
}

}  // namespace

Forecast predict(const recipe::Recipe& request, int ranks_per_host, int hosts, const fs::path& checkpoints,
                 bool restarts) {
  const Machine machine{.ranks = ranks_per_host * hosts,
                        .local_ranks = ranks_per_host,
                        .forked = ranks_per_host > 1 || restarts,
                        .restarts = restarts};
  const ModelSettings settings(request);
  if (can_read_data(request, settings)) {
    const TrainingInputs inputs = TrainingInputs::read(request, launch::threads_per_rank(1));
    const model::Architecture model = describe_model(inputs.settings, request);
    const Workload workload(inputs, machine.ranks);
    return with_work_counted(request,
                             {with_second_model(inputs.training, inputs.settings, model), model, workload, machine,
                              checkpoints, bytes_of(inputs.data)},
                             &inputs);
  }
  const Training training = assume_longest_samples(request, settings);
  const model::Architecture model =
      describe_model(training.objective.has_head() ? ModelSettings(as_recipe(training)) : settings, request);
  const Workload workload(training, machine.ranks);
  return with_work_counted(request,
                           {with_second_model(training, settings, model), model, workload, machine, checkpoints});
}

std::string describe_layout(const Plan& plan, const Machine& machine) {
  const recipe::Recipe recipe = as_recipe(plan);
  const EngineOptions& engine = plan.engine;
  std::string text = engine.store.on_gpu ? counted(machine.ranks, "GPU")
                                         : counted(machine.ranks, "rank") + " x " +
                                               counted(launch::threads_per_rank(machine.local_ranks), "thread");
  if (engine.store.replicas > 1) text += fmt::format(" in {} replicas", engine.store.replicas);
  text += machine.ranks > engine.store.replicas ? ", sharding " + value_of(recipe, "parallel.sharding")
                                                : ", nothing to shard";
  if (engine.store.offload != shard::Offload::kNone) text += ", offload to " + value_of(recipe, "parallel.offload");
  text += fmt::format("; {} matmuls", value_of(recipe, "train.precision"));
  if (!engine.store.on_gpu) text += fmt::format(" on {} kernels", value_of(recipe, "train.kernels"));
  if (!engine.store.on_gpu && engine.kernels == recipe::KernelChoice::kTuned) {
    text += fmt::format(" ({})", ops::tuned::vector_instructions());
  }
  text += fmt::format("; micro-batches of up to {} tokens", format_count(engine.decoder.micro_batch_tokens));
  if (engine.sharing) text += " with shared prefixes";
  if (engine.batching.exact) text += ", summed exactly";
  if (engine.batching.micro_batches > 1) text += fmt::format(", {} to a pass", engine.batching.micro_batches);
  if (plan.layout.recompute) {
    const std::optional<int64_t>& layers = plan.layout.recomputed_layers;
    text += layers ? fmt::format(", {} recomputed", counted(*layers, "layer")) : ", recomputed";
  }
  if (plan.layout.offload_activations != shard::Offload::kNone)
    text += ", layers' inputs offloaded to " + value_of(recipe, "parallel.offload_activations");
  if (plan.shadow != Shadow::kNone)
    text += plan.shadow == Shadow::kMemory ? "; shadows in memory" : "; shadows on disk";
  return text;
}

std::string forecast_as_text(const Forecast& forecast, const std::optional<timing::Estimate>& time) {
  const Footprint& footprint = forecast.footprint;
  std::string text = fmt::format("trained parameters: {}\n{}\n\n", format_count(forecast.trained_parameters),
                                 wrap_clauses("layout: " + describe_layout(forecast.plan, forecast.machine)));
  const auto add_row = [&](std::string_view label, const std::string& host, const std::string& device) {
    const bool has_device = forecast.machine.gpu && !device.empty();
    text += fmt::format("{:<22}{:>12}{}\n", label, host, has_device ? fmt::format("{:>12}", device) : "");
  };
  add_row("memory of each rank", "host", "device");
  for (size_t i = 0; i < kPurposeNames.size(); ++i) {
    if (ops::kPurposes[i] >= ops::Purpose::kCache && footprint.sampled_at_once == 0) break;
    add_row(fmt::format("  {}", kPurposeNames[i]), format_bytes(footprint.host[i]), format_bytes(footprint.device[i]));
  }
  if (forecast.plan.shadow != Shadow::kNone) add_row("  shadow", format_bytes(footprint.shadow_on_host), "");
  add_row("  program and samples", format_bytes(footprint.program_on_host), "");
  if (forecast.machine.gpu) {
    add_row("  temporaries", "", format_bytes(footprint.temporaries_on_device));
    add_row("  CUDA and NCCL", "", format_bytes(footprint.program_on_device));
  }
  add_row("  peak", format_bytes(footprint.peak_host_bytes()), format_bytes(footprint.peak_device_bytes()));
  const std::string limit = format_bytes(forecast.plan.layout.memory_limit);
  add_row("  limit", forecast.machine.gpu ? "" : limit, limit);
  if (footprint.sampled_at_once > 0) text += "\n" + wrap_clauses("sampling: " + describe_sampling(forecast)) + "\n";
  text += "\ntraffic of each rank in a step\n";
  for (const auto& [label, bytes] : {std::pair{"  to other ranks", footprint.traffic.network_bytes},
                                     {"  host and device", footprint.traffic.host_bytes},
                                     {"  to and from disk", footprint.traffic.disk_bytes}}) {
    text += fmt::format("{:<22}{:>12}\n", label, format_bytes(bytes));
  }
  text += fmt::format("\ndisk for offload, checkpoints and the result: {}\n", format_bytes(forecast.disk_bytes));
  if (time) text += time->as_text();
  return text + wrap_clauses(forecast.fits() ? "It fits." : "It does not fit: " + forecast.obstacle + ".") + "\n";
}

std::string forecast_as_json(const Forecast& forecast, const std::optional<timing::Estimate>& time) {
  const recipe::Recipe recipe = as_recipe(forecast.plan);
  const Footprint& footprint = forecast.footprint;
  Json json = {{"fits", forecast.fits()},
               {"trained_parameters", forecast.trained_parameters},
               {"disk_bytes", forecast.disk_bytes},
               {"peak_host_bytes", footprint.peak_host_bytes()},
               {"peak_device_bytes", footprint.peak_device_bytes()},
               {"memory_limit_bytes", forecast.plan.layout.memory_limit}};
  for (size_t i = 0; i < kPurposeNames.size(); ++i) {
    json["host_bytes"][kPurposeNames[i]] = footprint.host[i];
    json["device_bytes"][kPurposeNames[i]] = footprint.device[i];
  }
  if (forecast.plan.shadow != Shadow::kNone) {
    json["host_bytes"]["shadow"] = footprint.shadow_on_host;
    json["shadow"] = forecast.plan.shadow == Shadow::kMemory ? "memory" : "disk";
  }
  json["host_bytes"]["program"] = footprint.program_on_host;
  json["device_bytes"]["temporaries"] = footprint.temporaries_on_device;
  json["device_bytes"]["program"] = footprint.program_on_device;
  json["step_traffic_bytes"] = {{"network", footprint.traffic.network_bytes},
                                {"host", footprint.traffic.host_bytes},
                                {"disk", footprint.traffic.disk_bytes}};
  for (const char* key : {"parallel.sharding", "parallel.replicas", "parallel.offload", "parallel.offload_activations",
                          "train.recompute", "train.recomputed_layers", "train.micro_batch_tokens",
                          "train.micro_batches_per_pass", "train.share_prefixes", "train.precision"}) {
    json["layout"][key] = value_of(recipe, key);
  }
  if (footprint.sampled_at_once > 0)
    json["sampling"] = {{"texts_at_once", footprint.sampled_at_once}, {"holds_weights", footprint.holds_round}};
  if (!forecast.fits()) json["obstacle"] = forecast.obstacle;
  if (time) time->add_to(json);
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace shardtune::planning

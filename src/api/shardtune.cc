#include <shardtune/shardtune.h>

#include "api/isolated_call.h"
#include "base/log.h"
#include "infer/conversation.h"
#include "infer/scoring.h"
#include "launch/device.h"
#include "launch/rank_meeting.h"
#include "ops/gpu.h"
#include "plan/plan_report.h"
#include "publish/publish.h"
#include "recipe/foreign/import.h"
#include "run/starting_point.h"
#include "train/train.h"

namespace shardtune {
namespace {

constexpr int kMostRanks = 1024;
constexpr int kLargestCount = 1 << 20;

void check_range(std::string_view name, int value, int lowest, int highest) {
  if (value < lowest || value > highest)
    throw BadInput(fmt::format("{} is {}, but must be from {} to {}", name, value, lowest, highest));
}

recipe::Recipe read_request(const Recipe& given, int ranks, const run::CheckpointWriter& write = nullptr) {
  const recipe::foreign::Imported imported = recipe::foreign::import_recipe({given.file, given.settings, ranks});
  if (!imported.report.findings.empty()) log::line(imported.report.summary());
  for (const std::string& warning : imported.report.warnings()) log::warn("{}", warning);
  if (imported.wants_gpus && !imported.recipe.device && launch::resolve_device({}) == recipe::Device::kCpu)
    log::warn("the recipe asks for a GPU, but runs on the CPU: {}", ops::find_gpus().why_none);
  return run::with_starting_point(imported.recipe, given.settings, write);
}

}  // namespace

inline namespace v1 {

std::string version() { return SHARDTUNE_VERSION; }

Plan plan(const Recipe& recipe, int ranks) {
  check_range("ranks", ranks, 1, kMostRanks);
  const Json json = Json::parse(api::call_isolated([&](const api::Sender& /*send*/) {
    const planning::Forecast made = training::forecast(read_request(recipe, ranks), ranks, /*hosts=*/1);
    for (const std::string& warning : made.warnings) log::warn("{}", warning);
    return planning::forecast_as_json(made);
  }));
  return {.fits = json.at("fits"),
          .obstacle = json.value("obstacle", ""),
          .trained_parameters = json.at("trained_parameters"),
          .peak_host_bytes = json.at("peak_host_bytes"),
          .peak_device_bytes = json.at("peak_device_bytes"),
          .disk_bytes = json.at("disk_bytes")};
}

fs::path train(const Recipe& recipe, const TrainOptions& options) {
  check_range("ranks", options.ranks.value_or(1), 1, kMostRanks);
  check_range("max_restarts", options.max_restarts, 0, kLargestCount);
  const auto work = [&](const api::Sender& /*send*/) {
    const auto launch = launch::Launch::detect({.ranks_per_host = options.ranks, .max_restarts = options.max_restarts});
    log::set_quiet(launch.first_rank != 0);
    recipe::Recipe request;
    launch::check_before_meeting(
        launch, [&] { request = read_request(recipe, launch.ranks, publish::save_checkpoint_as_result); });
    return training::train(request, launch).string();
  };
  return api::call_isolated(work, {.should_stop = options.should_stop});
}

std::map<std::string, double> evaluate(const std::string& model, const Settings& settings) {
  // As CBOR, since JSON has no infinity for a perplexity.
  return Json::from_cbor(api::call_isolated([&](const api::Sender& /*send*/) {
    eval::Report report = infer::evaluate(infer::find_model(model, settings, infer::Use::kScore), {});
    if (!report.judge_failure.empty()) throw RunError("the judge gave no score: {}", report.judge_failure);
    report.scores["trained_tokens"] = report.trained_tokens;
    std::string bytes;
    Json::to_cbor(report.scores, bytes);
    return bytes;
  }));
}

std::string generate_text(const std::string& model, const std::string& prompt, const GenerateOptions& options) {
  check_range("max_tokens", options.max_tokens, 0, kLargestCount);
  const infer::Decoding decoding{.max_tokens = options.max_tokens,
                                 .temperature = options.temperature,
                                 .top_k = options.top_k,
                                 .top_p = options.top_p,
                                 .seed = options.seed,
                                 .stop = options.stop,
                                 .system = options.system};
  const auto work = [&](const api::Sender& send) {
    // The last newline is the terminal's and no part of the answer, so each waits for what follows it.
    std::string answer;
    size_t sent = 0;
    const auto add = [&](std::string_view piece) {
      answer += piece;
      const size_t sure = answer.size() - (answer.ends_with('\n') ? 1 : 0);
      if (sure > sent) send(std::string_view(answer).substr(sent, sure - sent));
      sent = sure;
    };
    infer::generate_text(infer::find_model(model, options.settings, infer::Use::kGenerate), decoding, prompt,
                         options.raw, add);
    return answer.substr(0, sent);
  };
  return api::call_isolated(work, {.on_piece = options.on_text});
}

fs::path export_model(const std::string& model, const fs::path& out, const ExportOptions& options) {
  return api::call_isolated([&](const api::Sender& /*send*/) {
    return publish::export_model(model, out, {.base = options.base, .type = options.dtype}).string();
  });
}

}  // namespace v1
}  // namespace shardtune

#include "cli/verbs.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/json.h"
#include "base/log.h"
#include "base/profile.h"
#include "base/quantity.h"
#include "job/inference.h"
#include "job/local_replicas.h"
#include "job/plan_report.h"
#include "job/replica_settings.h"
#include "job/train.h"
#include "quorum/lighthouse.h"

namespace shardtune::cli {
namespace {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw RunError("cannot write to standard output: {}", std::strerror(errno));
  }
}

recipe::Recipe recipe_from(std::span<const std::string> words) {
  std::error_code unreadable;
  if (words.empty() ||
      (words.front().find('=') != std::string::npos && !fs::is_regular_file(words.front(), unreadable))) {
    return recipe::read_recipe(std::nullopt, words);
  }
  return recipe::read_recipe(words.front(), words.subspan(1));
}

std::string on_one_line(std::string text) {
  std::ranges::replace(text, '\n', ' ');
  return text;
}

}  // namespace

void train(const Arguments& arguments) {
  const job::Launch launch = job::Launch::detect(arguments.launch);
  log::set_quiet(launch.first_rank != 0);
  if (arguments.profile) profile::request();
  const recipe::Recipe recipe = recipe_from(arguments.words);
  const fs::path result = arguments.launch.local_replicas ? job::train_with_local_replicas(recipe, arguments.launch)
                                                          : job::train(recipe, launch);
  if (launch.first_rank == 0) print(result.string() + "\n");
}

void plan(const Arguments& arguments) {
  const job::LaunchFlags& flags = arguments.launch;
  const job::Plan plan = job::make_plan(job::with_replica_settings(recipe_from(arguments.words)),
                                        flags.ranks_per_host.value_or(1), flags.hosts.value_or(1));
  for (const std::string& warning : plan.layout.warnings) log::warn("{}", warning);
  print(arguments.json ? job::plan_as_json(plan) : job::plan_as_text(plan));
}

void lighthouse(const Arguments& arguments) {
  quorum::serve_until_signalled(arguments.lighthouse,
                                [](const comm::Address& address) { print(address.url() + "\n"); });
}

void data(const Arguments& arguments) { job::show_data(recipe_from(arguments.words), arguments.json); }

void eval(const Arguments& arguments) {
  const bool predict = arguments.exact_match || arguments.show > 0;
  const job::Score score = job::evaluate(job::find_model(arguments.model, arguments.words, job::Use::kScore), predict);
  const std::span all = score.predictions;
  const std::span shown = all.first(std::min(arguments.show, std::ssize(all)));
  const int64_t matches = std::ranges::count_if(all, &eval::Prediction::matches);
  const double rate = predict ? static_cast<double>(matches) / static_cast<double>(all.size()) : 0;

  if (arguments.json) {
    Json json = {{"loss", score.loss}, {"perplexity", std::exp(score.loss)}, {"trained_tokens", score.trained_tokens}};
    if (predict) json["exact_match"] = rate;
    for (const eval::Prediction& one : shown)
      json["answers"].push_back({{"expected", one.expected}, {"answer", one.answer}});
    print(json.dump() + "\n");
    return;
  }
  for (const eval::Prediction& one : shown) {
    print(fmt::format("expected: {}\n{} {}\n\n", on_one_line(one.expected),
                      one.matches() ? "   right:" : "   wrong:", on_one_line(one.answer)));
  }
  print(fmt::format("loss {:.4f}, perplexity {:.3f}, over {}\n", score.loss, std::exp(score.loss),
                    counted(score.trained_tokens, "trained token")));
  if (predict) print(fmt::format("exact match {:.1f}% ({} of {})\n", 100 * rate, matches, all.size()));
}

void generate(const Arguments& arguments) {
  const job::ModelInUse model = job::find_model(arguments.model, arguments.words, job::Use::kGenerate);
  const bool ended = job::generate_text(model.recipe, {arguments.prompt, arguments.raw, arguments.max_tokens}, print);
  print("\n");
  if (!ended) log::info("stopped at --max-tokens {}", arguments.max_tokens);
}

}  // namespace shardtune::cli

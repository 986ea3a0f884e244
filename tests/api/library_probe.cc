// Calls the public library as someone else's program would, and prints what came of it as JSON.
#include <shardtune/shardtune.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <iostream>
#include <utility>

#include "base/json.h"

namespace {

using shardtune::Json;

void reap(int /*signal*/) {
  while (waitpid(-1, nullptr, WNOHANG) > 0) {
  }
}

shardtune::Recipe recipe_in(const Json& call) {
  return {call.value("file", ""), call.value("settings", shardtune::Settings())};
}

Json train(const Json& call) {
  shardtune::TrainOptions options;
  if (call.contains("ranks")) options.ranks = call.at("ranks").get<int>();
  options.max_restarts = call.value("max_restarts", 0);
  if (call.contains("stop_at"))
    options.should_stop = [&] { return std::filesystem::exists(call.at("stop_at").get<std::string>()); };
  return shardtune::train(recipe_in(call), options).string();
}

Json generate(const Json& call) {
  std::vector<std::string> pieces;
  shardtune::GenerateOptions options{.raw = call.value("raw", false), .max_tokens = call.at("max_tokens")};
  options.stop = call.value("stop", options.stop);
  if (call.contains("seed")) {
    options.seed = call.at("seed").get<uint64_t>();
    options.system = call.at("system").get<std::string>();
    options.temperature = call.at("temperature").get<double>();
    options.top_k = call.at("top_k").get<int>();
    options.top_p = call.at("top_p").get<double>();
  }
  options.on_text = [&](std::string_view piece) {
    if (call.value("interrupt", false)) throw std::length_error("enough");
    pieces.emplace_back(piece);
  };
  const std::string text = shardtune::generate_text(call.at("model"), call.at("prompt"), options);
  return {{"text", text}, {"pieces", pieces}};
}

Json outcome_of(const Json& call);

Json perform(const Json& call) {
  const std::string name = call.at("call");
  if (name == "version") return shardtune::version();
  if (name == "train") return train(call);
  if (name == "generate") return generate(call);
  if (name == "evaluate") return shardtune::evaluate(call.at("model"), recipe_in(call).settings);
  if (name == "export") {
    const shardtune::ExportOptions options{call.value("dtype", ""), call.value("base", "")};
    return shardtune::export_model(call.at("model"), call.at("out").get<std::string>(), options).string();
  }
  if (name == "plan") {
    const shardtune::Plan plan = shardtune::plan(recipe_in(call), call.at("ranks"));
    return {{"fits", plan.fits},
            {"obstacle", plan.obstacle},
            {"trained_parameters", plan.trained_parameters},
            {"peak_host_bytes", plan.peak_host_bytes},
            {"peak_device_bytes", plan.peak_device_bytes},
            {"disk_bytes", plan.disk_bytes}};
  }
  if (name == "at_once") {
    std::vector<std::future<Json>> threads;
    for (const Json& each : call.at("calls")) threads.push_back(std::async(std::launch::async, outcome_of, each));
    Json outcomes;
    for (std::future<Json>& thread : threads) outcomes.push_back(thread.get());
    return outcomes;
  }
  if (name == "use_openmp") {
    std::atomic<int> threads = 0;
#pragma omp parallel num_threads(3)
    ++threads;
    return threads.load();
  }
  if (name == "reap_children") return std::signal(SIGCHLD, reap) == SIG_DFL;
  return {{"reaps", std::signal(SIGCHLD, SIG_DFL) == reap}, {"catches_stop", std::signal(SIGTERM, SIG_DFL) != SIG_DFL}};
}

Json outcome_of(const Json& call) {
  try {
    return perform(call);
  } catch (const shardtune::BadInput& error) {
    return {{"BadInput", error.what()}};
  } catch (const shardtune::Stopped& error) {
    return {{"Stopped", error.what()}};
  } catch (const shardtune::Error& error) {
    return {{"Error", error.what()}};
  } catch (const std::length_error& error) {
    return {{"own", error.what()}};
  }
}

}  // namespace

// The argument is a JSON list of calls.
int main(int /*argc*/, char** argv) {  // NOLINT(bugprone-exception-escape)
  // Unflushed, to show that no forked process writes it again.
  std::cout << '[';
  const char* separator = "";
  for (const Json& call : Json::parse(argv[1])) std::cout << std::exchange(separator, ",") << outcome_of(call);
  std::cout << "]\n";
}

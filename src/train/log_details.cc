#include "train/log_details.h"

#include "base/json.h"

namespace shardtune::training {

void add_figures_of_objective(const objective::ObjectiveOptions& objective, const objective::Figures& figures,
                              Json& line) {
  if (objective.needs_reference()) line["kl"] = figures.kl;
  if (objective.steps_per_round() > 1) line["clipped"] = figures.clipped;
}

void add_figures_of_work(const step::Stepper& stepper, Json& line) {
  if (const std::optional<int64_t> tokens = stepper.shared_tokens()) line["shared_tokens"] = *tokens;
  if (const std::optional<step::LoadSummary>& load = stepper.expert_load())
    line.update({{"expert_load", load->busiest}, {"idle_experts", load->idle}});
  if (const std::optional<double> loss = stepper.balancing_loss()) line["router_loss"] = *loss;
}

Json describe_restart(const PreparedRun& run, const std::string& cause, int ranks,
                      std::chrono::duration<double> loading) {
  const int64_t done = run.first_step - 1;
  const char* const files = done > 0 ? "checkpoint" : "start";
  Json details = {{"reason", cause.empty() ? "the ranks were started again" : cause},
                  {"ranks", ranks},
                  {"from", run.shadows.recovery ? "shadows" : files},
                  {"seconds", loading.count()}};
  if (run.logged_step > done) details["reached"] = run.logged_step;
  return details;
}

}  // namespace shardtune::training

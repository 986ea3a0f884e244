#include "plan/timing/run_work.h"

#include <algorithm>
#include <cmath>

#include "eval/metrics.h"
#include "eval/prompt_answers.h"
#include "launch/free_space.h"
#include "launch/launcher.h"
#include "plan/objective_settings.h"
#include "plan/optimizer_settings.h"
#include "plan/timing/pass_work.h"

namespace shardtune::timing {
namespace {

using model::Architecture;
using shard::Offload;

constexpr double kFloatBytes = 4;
constexpr double kNewtonSchulzSteps = 5;

template <typename Measure>
double sum_over_parameters(const Architecture& model, const Measure& measure) {
  double sum = 0;
  for (const unit::Unit& unit : model.units) {
    for (const unit::Parameter& parameter : unit.parameters) sum += static_cast<double>(measure(parameter));
  }
  return sum;
}

// Each of Muon's steps multiplies a matrix by its transpose, squares that, and multiplies the matrix by the result.
int64_t newton_schulz_multiply_adds(const unit::Parameter& parameter) {
  if (!parameter.trained || !parameter.is_hidden_matrix) return 0;
  const int64_t side = std::min(parameter.matrix_rows(), parameter.cols());
  return 2 * side * parameter.size() + side * side * side * (parameter.rows / parameter.matrix_rows());
}

double mean_of(int64_t total, const data::Dataset& set) {
  return static_cast<double>(total) /
         static_cast<double>(std::max<int64_t>(set.size() * set.sequences_per_sample(), 1));
}

// Texts that the ranks generate between them.
struct Texts {
  double prompts = 0;
  double each = 1;  // Of a prompt, which is computed once for them all.
  double prompt_tokens = 0;
  double new_tokens = 0;
  double at_once = 1;  // On a rank.
};

class RunCounter {
 public:
  RunCounter(const recipe::Recipe& request, const planning::Forecast& forecast, const planning::Job& job,
             const planning::TrainingInputs* inputs)
      : plan_(forecast.plan),
        footprint_(forecast.footprint),
        machine_(forecast.machine),
        model_(job.model),
        inputs_(inputs),
        save_type_(planning::save_type(request, job.model)),
        step_(Rows::of(forecast.workload->steps(), machine_.ranks, plan_.engine.batching)),
        uncached_share_(find_uncached_share()) {}

  Work passes() const {
    const objective::ObjectiveOptions& objective = plan_.objective;
    Work work = pass_work(model_, decoder(), step_, Pass::kTraining);
    // The store's traffic has the weights of a second model, but not those of any other pass.
    if (plan_.second) work += pass_work(plan_.second->architecture, decoder(), step_, Pass::kScoring);
    if (objective.needs_reference() && !plan_.second && !has_stored_references()) work += scoring(model_, step_);
    if (objective.router_weight > 0) work += scoring(model_, step_);
    // KTO's baseline is of as many other texts, under the model and under the reference.
    if (objective.name == objective::Loss::kKto) work += 2 * scoring(model_, step_);
    if (machine_.gpu) work[kHostLink] += static_cast<double>(footprint_.traffic.host_bytes);
    if (!machine_.gpu) work[kFileCopy] += static_cast<double>(footprint_.traffic.network_bytes);
    return work;
  }

  Work streaming() const {
    const double bytes = static_cast<double>(footprint_.traffic.disk_bytes) - (is_on_disk() ? updated_bytes() : 0);
    // Of what is trained, about as much goes out as comes in.
    return offloaded(std::max(bytes, 0.0), is_on_disk() && !model_.trains_base ? 0 : 0.25);
  }

  Work update() const {
    const bool is_on_host = machine_.gpu && plan_.layout.offload != Offload::kNone;
    Work work{{is_on_host ? kHostUpdate : kUpdate, updated_bytes()},
              {kCall, 2 * static_cast<double>(model_.units.size())}};
    if (is_on_disk()) work += offloaded(updated_bytes(), state_bytes() / owners() / updated_bytes());
    if (plan_.optimizer.name == optim::Optimizer::kAdamW8Bit) work[kCodedState] += 2 * trained() / owners();
    if (plan_.optimizer.name == optim::Optimizer::kMuon)
      work[kPlainMatmul] += kNewtonSchulzSteps * sum_over_parameters(model_, newton_schulz_multiply_adds) / owners();
    if (plan_.shadow != planning::Shadow::kNone) work[kFileCopy] += state_bytes() / machine_.ranks;
    return work;
  }

  Work sampling() const {
    const objective::ObjectiveOptions& objective = plan_.objective;
    if (!objective.samples()) return {};
    const double prompt_tokens = inputs_ != nullptr ? mean_of(inputs_->data.train.tokens(), inputs_->data.train)
                                                    : static_cast<double>(plan_.data.prompt_limit());
    const Texts round{static_cast<double>(plan_.length.batch), static_cast<double>(objective.completions()),
                      prompt_tokens, static_cast<double>(objective.max_tokens),
                      static_cast<double>(footprint_.sampled_at_once)};
    return 1 / static_cast<double>(objective.steps_per_round()) * generation(round);
  }

  Work checkpoint() const {
    return state_bytes() / machine_.ranks * Work{{kHash, 1}, {kFileWrite, 1}, {kDiskWrite, 1}};
  }

  Work start(int64_t steps) const {
    Work work = loading(model_) + hashing(model_);
    if (plan_.second) work += loading(plan_.second->architecture) + hashing(plan_.second->architecture);
    work += {{kStart, 1},
             {kFreshMemory, static_cast<double>(footprint_.peak_host_bytes() - footprint_.program_on_host)},
             {kFileWrite, static_cast<double>(footprint_.offloaded_to_disk)}};
    if (!has_stored_references()) return work;
    if (inputs_ != nullptr) steps = std::min(steps, inputs_->order.steps_for_all());
    return work + static_cast<double>(steps) * scoring(model_, step_);
  }

  // They come before step 1, now and then, and at the end. The last is of the result as it was saved, if that differs.
  Work validation() const {
    if (inputs_ == nullptr) return {};
    const std::optional<data::Dataset>& set = inputs_->data.validation;
    if (!set) return {};
    const planning::Length& length = plan_.length;
    const Work one = plan_.objective.samples() ? completing(*set) : scoring_with_answers(*set);
    const int64_t between = length.eval_every > 0 ? (length.steps - 1) / length.eval_every : 0;
    const bool is_wider = !machine_.gpu && plan_.arithmetic.precision != recipe::Precision::kFp32;
    const bool differs =
        is_wider || save_type_ != ops::DType::kF32 || (model_.adapter && model_.adapter->quantised_base);
    const bool scores_last_step = !differs || !plan_.eval.best_metric().empty();
    const Work of_steps = static_cast<double>(1 + between + (scores_last_step ? 1 : 0)) * one;
    if (!differs) return of_steps;
    Work of_result = one + loading(model_) + Work{{kFreshMemory, weight_bytes(model_, ops::DType::kF32) / sharers()}};
    if (is_wider) of_result[kFp32Matmul] = std::exchange(of_result[kMatmul], 0);
    return of_steps + of_result;
  }

  Work result() const {
    return trained() * static_cast<double>(bytes_of(save_type_)) / machine_.ranks *
           Work{{kFileWrite, 1}, {kDiskWrite, 1}};
  }

 private:
  const model::DecoderOptions& decoder() const { return plan_.engine.decoder; }
  bool is_on_disk() const { return plan_.layout.offload == Offload::kDisk; }
  double trained() const { return static_cast<double>(model_.trained_parameter_count()); }
  double state_bytes() const { return static_cast<double>(planning::trained_state_bytes(plan_.optimizer, model_)); }

  // Among how many ranks the optimizer's state is divided, and the weights.
  double owners() const {
    const bool is_whole = plan_.layout.sharding == shard::Strategy::kNoShard;
    return is_whole ? 1 : machine_.ranks / static_cast<double>(plan_.layout.replicas);
  }
  double sharers() const { return plan_.layout.sharding == shard::Strategy::kOptimGradsParams ? owners() : 1; }

  // The norm and the update each read the gradient, and the update reads and writes the state.
  double updated_bytes() const { return 2 * (kFloatBytes * trained() + state_bytes()) / owners(); }

  bool has_stored_references() const {
    return plan_.objective.has_paired_reference() && !planning::refers_to_base(plan_.objective, model_);
  }

  // Of what is offloaded to disk or streams from the model's files, that for which the system's cache has no room.
  double find_uncached_share() const {
    const double frozen = is_on_disk() && model_.adapter ? weight_bytes(model_, decoder().compute) : 0;
    const double in_files = frozen + static_cast<double>(footprint_.offloaded_to_disk * machine_.local_ranks);
    if (in_files == 0) return 0;
    const int64_t room = launch::free_memory() - footprint_.peak_host_bytes() * machine_.local_ranks;
    return std::clamp(1 - static_cast<double>(room) / in_files, 0.0, 1.0);
  }

  Work offloaded(double bytes, double written_share) const {
    return bytes * Work{{kFileCopy, 1},
                        {kDiskRead, uncached_share_ * (1 - written_share)},
                        {kDiskWrite, uncached_share_ * written_share}};
  }

  // Of all the weights for one pass, from wherever the layout keeps them.
  Work fetching(const Architecture& model) const {
    const double bytes = weight_bytes(model, decoder().compute);
    Work work = is_on_disk() ? offloaded(bytes / sharers(), 0) : Work();
    if (machine_.gpu && plan_.layout.offload != Offload::kNone) work[kHostLink] += bytes / sharers();
    if (!machine_.gpu) work[kFileCopy] += bytes - bytes / sharers();
    return work;
  }

  Work scoring(const Architecture& model, const Rows& rows) const {
    return pass_work(model, decoder(), rows, Pass::kScoring) + rows.passes * fetching(model);
  }

  Work generation(const Texts& texts) const {
    const double prompts = std::max(texts.prompts / machine_.ranks, 1 / texts.each);
    const double count = prompts * texts.each;
    const double turns = std::ceil(count / std::max(texts.at_once, 1.0));
    const double of_prompts =
        std::max(turns, prompts * texts.prompt_tokens / static_cast<double>(decoder().micro_batch_tokens));
    const Rows begun{{{0, texts.prompt_tokens, std::ceil(prompts)}}, std::ceil(prompts), of_prompts, of_prompts};
    const double passes = turns * texts.new_tokens;
    const Rows continued{{{texts.prompt_tokens, texts.new_tokens, count}}, count * texts.new_tokens, passes, passes};
    return pass_work(model_, decoder(), begun, Pass::kScoring) +
           pass_work(model_, decoder(), continued, Pass::kDecoding) +
           (footprint_.holds_round ? 1 : of_prompts + passes) * fetching(model_);
  }

  double answered_in(const data::Dataset& set) const {
    return static_cast<double>(std::min(plan_.eval.answers.value_or(set.size()), set.size()));
  }

  Work completing(const data::Dataset& prompts) const {
    return generation({answered_in(prompts), 1, mean_of(prompts.tokens(), prompts),
                       static_cast<double>(eval::completion_limit(plan_.eval, plan_.objective)),
                       static_cast<double>(plan_.eval.batch)});
  }

  // An answer is taken to be as long as the expected one.
  Work scoring_with_answers(const data::Dataset& set) const {
    const Rows rows = Rows::of(set, plan_, machine_.ranks);
    Work work = scoring(model_, rows);
    if (plan_.second) work += scoring(plan_.second->architecture, rows);
    // A student is also scored without its teacher, and an adapter's base as its reference.
    if (plan_.second ? plan_.second->is_teacher() : plan_.objective.needs_reference() && !has_stored_references())
      work += scoring(model_, rows);
    if (set.is_labelled() || !eval::wants_answers(plan_.eval)) return work;
    const double expected = mean_of(set.trained_tokens(), set);
    return work + generation({answered_in(set), 1, mean_of(set.tokens(), set) - expected,
                              std::min(expected, static_cast<double>(plan_.eval.max_tokens.value_or(INT32_MAX))),
                              static_cast<double>(plan_.eval.batch)});
  }

  static double stored_bytes(const Architecture& model) {
    return sum_over_parameters(model, [](const unit::Parameter& one) { return one.size() * bytes_of(one.stored); });
  }

  Work loading(const Architecture& model) const {
    const auto if_quantised = [](const unit::Parameter& one) { return one.code == ops::Code::kNf4 ? one.size() : 0; };
    const double bytes = stored_bytes(model) / sharers();
    return {{kFileCopy, bytes},
            {kHostLink, machine_.gpu ? bytes : 0},
            {kQuantisedWeight, sum_over_parameters(model, if_quantised) / sharers()}};
  }

  // For the run's fingerprint, on all the host's cores. Files that do not fit in memory come from the disk.
  Work hashing(const Architecture& model) const {
    const double bytes = stored_bytes(model);
    const double uncached = std::max(bytes - static_cast<double>(launch::free_memory()), 0.0);
    return {{kHash, bytes / launch::threads_per_rank(1)}, {kDiskRead, uncached / machine_.local_ranks}};
  }

  const planning::Plan& plan_;
  const planning::Footprint& footprint_;
  const planning::Machine& machine_;
  const Architecture& model_;
  const planning::TrainingInputs* inputs_;
  ops::DType save_type_;
  Rows step_;
  double uncached_share_;
};

double mean_step_tokens(std::span<const planning::Workload::Step> steps) {
  double tokens = 0;
  for (const planning::Workload::Step& step : steps) tokens += static_cast<double>(step.forest.rows_apart());
  return tokens / static_cast<double>(steps.size());
}

}  // namespace

RunWork RunWork::of(const recipe::Recipe& request, const planning::Forecast& forecast, const planning::Job& job,
                    const planning::TrainingInputs* inputs) {
  const planning::Plan& plan = forecast.plan;
  const RunCounter counter(request, forecast, job, inputs);
  const std::optional<int64_t> steps = inputs != nullptr ? plan.length.steps : request.train.steps;
  return {.steps = steps,
          .mean_tokens = inputs != nullptr ? std::optional(mean_of(inputs->data.train.tokens(), inputs->data.train))
                                           : std::nullopt,
          .step_tokens = mean_step_tokens(forecast.workload->steps()),
          .is_upper_bound = inputs == nullptr || plan.objective.samples() || plan.eval.patience.has_value(),
          .passes = counter.passes(),
          .streaming = counter.streaming(),
          .update = counter.update(),
          .sampling = counter.sampling(),
          .checkpoint = counter.checkpoint(),
          .start = counter.start(steps.value_or(0)),
          .validation = counter.validation(),
          .result = counter.result()};
}

}  // namespace shardtune::timing

#include "plan/exact_settings.h"

#include "base/quantity.h"
#include "eval/metrics.h"

namespace shardtune::planning {
namespace {

constexpr int64_t kExactMicroBatchTokens = 1024;
// The fixed point's unit is about a hundredth of this.
constexpr double kLeastExactEps = 1e-12;
// The share of the ranks' turns that may pass without a micro-batch before the user hears of it.
constexpr double kMostIdleTurns = 0.2;

}  // namespace

void check_can_be_exact(const recipe::Recipe& request, const Training& training) {
  if (!training.arithmetic.exact) return;
  const auto refuse_if = [](bool is_set, std::string_view setting, std::string_view reason, std::string_view fix) {
    if (is_set)
      throw InputError("train.exact does not go with {}, since {}; {}, or train.exact=false", setting, reason, fix);
  };
  refuse_if(training.arithmetic.on_gpu(), "device=cuda", "a GPU's kernels do not keep their sums in one order",
            "set device=cpu");
  refuse_if(training.arithmetic.kernels != recipe::KernelChoice::kTuned, "train.kernels=portable",
            "only the tuned kernels are made to give the same bits in any shard", "set it to auto");
  refuse_if(request.train.micro_batches_per_pass.value_or(1) > 1, "train.micro_batches_per_pass above 1",
            "the gradients of a pass are summed in fp32", "set it to auto");

  const recipe::ParallelOptions& parallel = request.parallel;
  const char* const rounds = "it rounds only what passes between ranks";
  refuse_if(parallel.reduce_dtype != recipe::Precision::kFp32, "parallel.reduce_dtype=bf16", rounds, "set it to fp32");
  refuse_if(parallel.gather_dtype.has_value(), "parallel.gather_dtype", "it changes only the weights that are sharded",
            "set it to auto");
  refuse_if(parallel.average_in_collective, "parallel.average_in_collective", rounds, "set it to false");
  refuse_if(!parallel.keep_whole.empty(), "parallel.keep_whole", "it can part matrices that share a matmul",
            "set it to none");

  const optim::OptimizerOptions& optimizer = training.optimizer;
  refuse_if(optimizer.sync != optim::Sync::kEveryStep, "optimizer.sync", "each replica would take steps of its own",
            "set it to every_step");
  refuse_if(optimizer.name != optim::Optimizer::kSgd && optimizer.eps < kLeastExactEps, "so small an optimizer.eps",
            "gradients of that size are rounded coarsely", fmt::format("set it to {} or more", kLeastExactEps));

  const char* const samples = "a sampled token can depend on the texts beside it, and so on the ranks";
  const bool is_grpo = training.objective.name == objective::Loss::kGrpo;
  refuse_if(training.objective.samples(), is_grpo ? "objective.name=grpo" : "objective.answers=student", samples,
            is_grpo ? "choose another objective" : "choose other answers");
  const std::string best = training.eval.best_metric();
  refuse_if(!best.empty() && eval::is_of_answers(best), "eval.best=" + best, samples, "set it to loss");
}

recipe::Recipe with_exact_batching(recipe::Recipe request, const Workload& workload) {
  int64_t tokens = kExactMicroBatchTokens;
  // A long prefix needs room for several samples beside it.
  while (workload.shares() && tokens < 2 * workload.longest_sample()) tokens *= 2;
  request.train.micro_batch_tokens = request.train.micro_batch_tokens.value_or(tokens);
  return request;
}

void note_idle_ranks(const Plan& plan, const Job& job, std::vector<std::string>& warnings) {
  const double idle = job.workload.demand(plan.engine.batching).idle_turns;
  if (!plan.arithmetic.exact || idle <= kMostIdleTurns) return;
  warnings.push_back(
      fmt::format("with train.exact, the steps have too few micro-batches for {}, which will wait {:.0f}% of the time; "
                  "raise train.batch or lower train.micro_batch_tokens, alike in all the runs that are to agree",
                  counted(job.machine.ranks, "rank"), 100 * idle));
}

}  // namespace shardtune::planning

// The reward `judge`.
#include "reward/judge.h"
#include "reward/source.h"

namespace shardtune::reward {
namespace {

class JudgeSource final : public Source {
 public:
  JudgeSource(Slot slot, const recipe::EvalOptions& options) : slot_(std::move(slot)), judge_(options) {}

  void score(std::span<PromptGroup* const> groups, const std::stop_token& ending) override {
    std::vector<Answer> answers;
    std::vector<std::pair<PromptGroup*, size_t>> owners;
    for (PromptGroup* group : groups) {
      for (size_t i = 0; const Completion& completion : group->completions) {
        answers.push_back(Answer::to(group->prompt, completion.text));
        owners.emplace_back(group, i++);
      }
    }
    const Judgement judgement = judge_.judge(answers, [&](int64_t /*done*/) {
      if (ending.stop_requested()) throw RunError("the run has ended");
    });
    if (judgement.broke_at) {
      owners[*judgement.broke_at].first->fail(slot_.name, "failed: " + judgement.failure,
                                              "mend the judge's server, or correct eval.judge_url");
    }
    for (size_t i = 0; const Verdict& verdict : judgement.verdicts) {
      const auto [group, completion] = owners[i++];
      group->set(slot_, completion, verdict.score);
      group->note(completion, "judge_reply", verdict.reply);
      if (!verdict.score) group->withhold(completion, verdict.reply);
    }
  }

 private:
  Slot slot_;
  Judge judge_;
};

}  // namespace

std::unique_ptr<Source> judge_source(Slot slot, const recipe::EvalOptions& options) {
  return std::make_unique<JudgeSource>(std::move(slot), options);
}

}  // namespace shardtune::reward

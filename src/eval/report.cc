#include "eval/report.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "eval/bleu.h"
#include "objective/kto.h"
#include "objective/preference.h"
#include "reward/settings.h"

namespace shardtune::eval {
namespace {

Json& prediction_of(Report& report, size_t sample) {
  Json& row = report.predictions[sample];
  row["sample"] = sample;
  return row;
}

double mean(double sum, size_t count) { return sum / static_cast<double>(count); }

bool is_desirable(const data::Dataset& set, size_t sample) {
  return set.task() != data::Task::kUnpaired || set.targets(static_cast<int64_t>(sample)).front() > 0;
}

// Of the answers that are to be learnt.
void add_perplexity(Report& report, const data::Dataset& set, std::span<const unit::Sample> samples,
                    const step::Evaluation& evaluation) {
  double log_prob = 0;
  size_t tokens = 0;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!is_desirable(set, i)) continue;
    log_prob += evaluation.scores[i * samples[i].size()];
    tokens += samples[i].front().trained_tokens();
  }
  if (tokens > 0) report.scores["perplexity"] = std::exp(-mean(log_prob, tokens));
}

void add_paired_rewards(Report& report, std::span<const unit::Sample> samples, const step::Evaluation& evaluation,
                        const objective::Preference& preference) {
  const auto pair_of = [](std::span<const double> all, size_t i) { return all.empty() ? all : all.subspan(2 * i, 2); };
  double right = 0;
  double margins = 0;
  for (size_t i = 0; i < samples.size(); ++i) {
    const objective::Scored scored{samples[i], pair_of(evaluation.scores, i), pair_of(evaluation.references, i)};
    const double chosen = preference.reward(scored, 0);
    const double rejected = preference.reward(scored, 1);
    // Against itself a model has rewards that are only rounding errors, which must not count as wins.
    const double noise = 1e-6 * preference.beta() * std::abs(scored.scores[0] + scored.scores[1]);
    right += chosen - rejected > (preference.needs_reference() ? noise : 0) ? 1 : 0;
    margins += chosen - rejected;
    prediction_of(report, i).update(
        {{"loss", evaluation.losses[i]}, {"chosen_reward", chosen}, {"rejected_reward", rejected}});
  }
  report.scores["reward_accuracy"] = mean(right, samples.size());
  report.scores["reward_margin"] = mean(margins, samples.size());
}

// A sample is right if its reward has the sign that it should. The margin is between the two kinds' means.
void add_unpaired_rewards(Report& report, const data::Dataset& set, std::span<const unit::Sample> samples,
                          const step::Evaluation& evaluation, const objective::ObjectiveOptions& options) {
  const objective::Kto kto(options);
  double right = 0;
  std::array<double, 2> sums{};
  std::array<size_t, 2> counts{};
  for (size_t i = 0; i < samples.size(); ++i) {
    const auto own = [i](std::span<const double> all) { return all.subspan(i, 1); };
    const double reward = kto.reward({samples[i], own(evaluation.scores), own(evaluation.references)});
    const double noise = 1e-6 * options.resolved_beta() * std::abs(evaluation.scores[i]);
    const bool is_good = is_desirable(set, i);
    right += (is_good ? reward : -reward) > noise ? 1 : 0;
    sums[is_good ? 1 : 0] += reward;
    ++counts[is_good ? 1 : 0];
    prediction_of(report, i).update(
        {{"loss", evaluation.losses[i]}, {is_good ? "chosen_reward" : "rejected_reward", reward}});
  }
  report.scores["reward_accuracy"] = mean(right, samples.size());
  if (counts[0] > 0 && counts[1] > 0)
    report.scores["reward_margin"] = mean(sums[1], counts[1]) - mean(sums[0], counts[0]);
}

void add_classes(Report& report, const data::Dataset& set, const step::Evaluation& evaluation) {
  const std::vector<std::string>& classes = set.classes();
  double right = 0;
  for (int64_t i = 0; i < set.size(); ++i) {
    const std::span logits = std::span(evaluation.scores).subspan(i * classes.size(), classes.size());
    const auto expected = static_cast<int64_t>(set.targets(i).front());
    const int64_t predicted = std::ranges::max_element(logits) - logits.begin();
    right += predicted == expected ? 1 : 0;
    Json& row = prediction_of(report, i);
    row.update({{"expected", classes[expected]}, {"answer", classes[predicted]}, {"loss", evaluation.losses[i]}});
    const double normaliser = objective::log_sum_exp(logits);
    for (size_t k = 0; k < classes.size(); ++k) row["probabilities"][classes[k]] = std::exp(logits[k] - normaliser);
  }
  report.scores["accuracy"] = mean(right, set.size());
}

// A sample is right if all its classes are. F1 is the micro average.
void add_several_classes(Report& report, const data::Dataset& set, const step::Evaluation& evaluation) {
  const std::vector<std::string>& classes = set.classes();
  double right = 0;
  double hits = 0;
  size_t named = 0;
  for (int64_t i = 0; i < set.size(); ++i) {
    const std::vector<float> targets = set.targets(i);
    Json& row = prediction_of(report, i);
    row.update({{"expected", Json::array()}, {"answer", Json::array()}, {"loss", evaluation.losses[i]}});
    for (size_t k = 0; k < classes.size(); ++k) {
      const double logit = evaluation.scores[i * classes.size() + k];
      if (targets[k] > 0) row["expected"].push_back(classes[k]);
      if (logit > 0) row["answer"].push_back(classes[k]);
      hits += targets[k] > 0 && logit > 0 ? 2 : 0;
      row["probabilities"][classes[k]] = 1 / (1 + std::exp(-logit));
    }
    right += row["expected"] == row["answer"] ? 1 : 0;
    named += row["expected"].size() + row["answer"].size();
  }
  report.scores["accuracy"] = mean(right, set.size());
  report.scores["f1"] = mean(hits, std::max<size_t>(named, 1));
}

void add_errors(Report& report, const data::Dataset& set, const step::Evaluation& evaluation, double unit) {
  double squares = 0;
  double distances = 0;
  for (int64_t i = 0, score = 0; i < set.size(); ++i) {
    Json expected = Json::array();
    Json answers = Json::array();
    for (const float target : set.targets(i)) {
      const double answer = unit * evaluation.scores[score++];
      squares += (answer - target) * (answer - target);
      distances += std::abs(answer - target);
      answers.push_back(answer);
      // As the file spelt it, and not with the digits that widening adds.
      expected.push_back(Json::parse(fmt::format("{}", target)).get<double>());
    }
    const bool is_one = answers.size() == 1;
    prediction_of(report, i).update({{"expected", is_one ? expected[0] : expected},
                                     {"answer", is_one ? answers[0] : answers},
                                     {"loss", evaluation.losses[i]}});
  }
  report.scores["mse"] = mean(squares, evaluation.scores.size());
  report.scores["mae"] = mean(distances, evaluation.scores.size());
}

}  // namespace

Report Report::of(const data::Dataset& set, std::span<const unit::Sample> samples, const step::Evaluation& evaluation,
                  const objective::ObjectiveOptions& objective, const data::ChatFormat& format) {
  Report report{.trained_tokens = evaluation.totals.trained_tokens};
  report.scores["loss"] = evaluation.totals.loss;
  if (!set.is_labelled()) add_perplexity(report, set, samples, evaluation);
  for (int64_t i = 0; set.is_labelled() && format.has_tokenizer() && i < set.size(); ++i)
    prediction_of(report, i)["prompt"] = format.tokenizer().decode(set[i].input_ids, /*skip_special=*/true);
  if (set.task() == data::Task::kPreference)
    add_paired_rewards(report, samples, evaluation, objective::Preference(objective));
  if (set.task() == data::Task::kUnpaired) add_unpaired_rewards(report, set, samples, evaluation, objective);
  if (set.task() == data::Task::kClass) add_classes(report, set, evaluation);
  if (set.task() == data::Task::kClasses) add_several_classes(report, set, evaluation);
  if (set.task() == data::Task::kNumber) add_errors(report, set, evaluation, objective.label_unit());
  return report;
}

void Report::add_answers(std::span<const Answer> answers) {
  for (size_t i = 0; const Answer& answer : answers) {
    Json& row = prediction_of(*this, i++);
    row.update({{"prompt", answer.prompt}, {"expected", answer.expected}, {"answer", answer.written}});
    if (!answer.accepted.empty() && answer.accepted.front() != answer.expected) row["accepted"] = answer.accepted;
  }
}

void Report::add_exact_match(std::span<const Answer> answers) {
  const auto right = std::ranges::count_if(
      answers, [](const Answer& one) { return std::ranges::count(one.accepted, one.written) > 0; });
  compared_answers = std::ranges::count_if(answers, [](const Answer& one) { return !one.accepted.empty(); });
  scores["exact_match"] = mean(static_cast<double>(right), compared_answers);
}

// Of several accepted answers, the closest is the reference.
void Report::add_bleu(std::span<const Answer> answers) {
  Bleu corpus;
  double sum = 0;
  size_t compared = 0;
  for (size_t i = 0; const Answer& answer : answers) {
    Json& own = prediction_of(*this, i++)["sentence_bleu"];
    if (answer.accepted.empty()) continue;
    const auto against = [&](const std::string& reference) { return Bleu::of_sentence(answer.written, reference); };
    const std::string& closest = *std::ranges::max_element(answer.accepted, {}, against);
    corpus.add(answer.written, closest);
    own = against(closest);
    sum += own.get<double>();
    ++compared;
  }
  scores["bleu"] = corpus.corpus_score();
  scores["sentence_bleu"] = mean(sum, compared);
}

void Report::add_judgement(const reward::Judgement& judgement) {
  double sum = 0;
  size_t scored = 0;
  for (size_t i = 0; const reward::Verdict& verdict : judgement.verdicts) {
    prediction_of(*this, i++)
        .update({{"judge", verdict.score ? Json(*verdict.score) : Json()}, {"judge_reply", verdict.reply}});
    sum += verdict.score.value_or(0);
    scored += verdict.score ? 1 : 0;
  }
  judge_failure = judgement.failure;
  if (judge_failure.empty()) scores["judge"] = mean(sum, scored);
  scores["judge_failures"] = judgement.verdicts.size() - scored;
}

void Report::add_rewards(const reward::Scores& rewards, std::span<const std::string> names) {
  const auto or_null = [](const std::optional<double>& value) { return value ? Json(*value) : Json(); };
  for (const auto& [sample, group] : rewards.groups) {
    const reward::Score& score = group.front();
    Json& row = prediction_of(*this, sample);
    row["reward"] = or_null(score.total);
    for (size_t i = 0; i < names.size(); ++i) row[reward::metric_of(names[i])] = or_null(score.values[i]);
    if (!score.notes.empty()) row["notes"] = score.notes;
  }
  scores.update(rewards.means);
}

Json Report::answers() const {
  Json rows = Json::array();
  for (const Json& row : predictions) {
    if (!row.contains("answer")) break;
    rows.push_back(
        {{"prompt", row.value("prompt", "")}, {"expected", row.at("expected")}, {"answer", row.at("answer")}});
  }
  return rows;
}

void Report::add_score(const std::string& name, const Json& value) {
  if (value.is_number()) scores[name] = value.get<double>();
  if (!value.is_array()) return;
  double sum = 0;
  size_t scored = 0;
  for (size_t i = 0; const Json& own : value) {
    prediction_of(*this, i++)[name] = own;
    if (own.is_null()) continue;
    sum += own.get<double>();
    ++scored;
  }
  if (scored > 0) scores[name] = mean(sum, scored);
}

void Report::save_predictions(const fs::path& file) const {
  std::string lines;
  for (const Json& row : predictions) lines += row.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  write_file_atomically(file, lines);
}

std::string Report::summary() const {
  if (scores.empty()) return "without a score";
  std::string text;
  for (const auto& score : scores.items()) {
    const Json& value = score.value();
    if (value.is_number_integer() && value == 0) continue;
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", score.key(),
                        value.is_number_integer() ? value.dump() : fmt::format("{:.4f}", value.get<double>()));
  }
  return text;
}

}  // namespace shardtune::eval

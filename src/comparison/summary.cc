#include "comparison/summary.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "comparison/stored_report.h"
#include "export/model_card.h"
#include "run/past_run.h"
#include "run/run_folder.h"

namespace shardtune::comparison {
namespace {

using run::RunFolder;

std::string text_at(const Json& object, const char* key) { return object.at(key).get<std::string>(); }

std::string side_of(const Json& score, const char* side) {
  return score.at(side).is_null() ? "" : text_at(score.at(side), "text");
}

// Empty unless `result` is a run's. Its reports are in its own folder, or for a replica also in the one above.
std::vector<fs::path> folders_with_reports(const fs::path& result) {
  std::error_code absent;
  const fs::path path = fs::canonical(result, absent);
  const fs::path run = path.parent_path();
  const bool is_result = path.filename() == RunFolder::kModel || path.filename() == RunFolder::kAdapter;
  if (!is_result || !RunFolder::holds_run(run)) return {};
  std::vector<fs::path> folders = {run};
  if (run.filename().string().starts_with(RunFolder::kReplicaPrefix)) folders.push_back(run.parent_path());
  std::erase_if(folders, [](const fs::path& folder) { return stored_report_names(folder).empty(); });
  return folders;
}

Json most_telling_report(const fs::path& result) {
  const std::vector<fs::path> folders = folders_with_reports(result);
  if (folders.empty()) return nullptr;
  const std::string weights = digest_of_result(result);
  const auto merit = [](const Json& report) {
    return std::tuple(!report.at("against").is_null(), report.at("file").is_null(), report.at("created").get<double>());
  };
  Json best;
  for (const fs::path& folder : folders) {
    for (const std::string& name : stored_report_names(folder)) {
      Json report = read_report(folder, name);
      if (report.is_null() || report.at("weights") != weights) continue;
      if (best.is_null() || merit(report) > merit(best)) best = std::move(report);
    }
  }
  return best;
}

std::string caveat_for(const Json& seen) {
  if (seen.is_null()) return ", but may also occur in the training data";
  return seen == 0 ? "" : fmt::format(", but {} also occur in the training data", format_count(seen.get<int64_t>()));
}

std::string as_markdown(const Json& report) {
  const Json& verdict = report.at("verdict");
  const std::string curves = fmt::format("What the training curves show: {}.\n", text_at(report.at("curves"), "title"));
  if (report.at("against").is_null())
    return "\n## Evaluation\n\nThe model was not compared with its base on rows that it had not seen.\n\n" + curves;
  std::string text =
      fmt::format("\n## Evaluation\n\n**{}.** {}\n\n| Score | {} | Tuned model | Change |\n| --- | --- | --- | --- |\n",
                  text_at(verdict, "title"), text_at(verdict, "text"), text_at(report, "against"));
  for (const Json& score : report.at("scores")) {
    text += fmt::format("| {} | {} | {} | {} |\n", text_at(score, "label"), side_of(score, "base"),
                        side_of(score, "tuned"), change_in_words(text_at(score, "verdict")));
  }
  text += fmt::format(
      "\nThe rows {}{}. They were scored with the run's result as it was saved{}, before any merging or change of "
      "precision.\n\n",
      report.at("file").is_null() ? "were held out from training" : "are from a file that was chosen after training",
      caveat_for(report.at("data").at("seen")), report.at("quantised") == true ? ", on its base in NF4" : "");
  return text + curves;
}

}  // namespace

std::string change_in_words(const std::string& name) {
  if (name == "better" || name == "worse") return name == "better" ? "Better" : "Worse";
  if (name == "unclear") return "No clear change";
  return name == "same" ? "Same" : "";
}

std::string as_text(const Json& report) {
  const auto paragraph = [](const Json& part) {
    return wrap_words(fmt::format("{}. {}", text_at(part, "title"), text_at(part, "text")), "") + "\n";
  };
  std::string text = paragraph(report.at("verdict"));
  if (!report.at("scores").empty()) {
    const std::string rival = report.at("against").is_null() ? "" : text_at(report, "against");
    const auto add_line = [&](const std::string& name, const std::string& base, const std::string& tuned,
                              const std::string& change) {
      text += fmt::format("  {:21}{:>{}}{:>13}{}{}\n", name, base, std::max<size_t>(rival.size(), 10), tuned,
                          change.empty() ? "" : "  ", change);
    };
    text += "\n";
    add_line("", rival, "Tuned model", "");
    for (const Json& score : report.at("scores")) {
      add_line(text_at(score, "label"), side_of(score, "base"), side_of(score, "tuned"),
               change_in_words(text_at(score, "verdict")));
    }
  }
  for (const Json& note : report.at("notes")) text += "\n" + wrap_words(note.get<std::string>(), "") + "\n";
  return text + "\n" + paragraph(report.at("curves"));
}

std::string card_section(const fs::path& result) {
  try {
    const Json report = most_telling_report(result);
    return report.is_null() ? "" : as_markdown(report);
  } catch (const InputError& error) {
    log::warn("the model card goes without the run's report: {}", error.what());
  } catch (const Json::exception& error) {
    log::warn("the model card goes without the run's report, which is damaged: {}", json_error_text(error));
  }
  return "";
}

std::optional<std::string> card_of_result(const fs::path& result) {
  if (folders_with_reports(result).empty() || fs::exists(result / "README.md")) return std::nullopt;
  const run::PastRun run(fs::canonical(result).parent_path());
  const std::string& base = run.recipe().model;
  return exporting::brief_card({base, run.base_is_on_hub(), run.base_is_on_hub() ? "" : base}, run.trained_adapter(),
                               card_section(result));
}

}  // namespace shardtune::comparison

#include "comparison/html.h"

#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/quantity.h"
#include "comparison/measures.h"
#include "comparison/summary.h"

namespace shardtune::comparison {

namespace {

// Every text of a report reaches the page through this.
std::string escaped(const Json& text) {
  return absl::StrReplaceAll(text.get<std::string>(),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string badge(const Json& change) {
  const std::string words = change_in_words(change.get<std::string>());
  return words.empty() ? "" : fmt::format(R"(<span class="badge {}">{}</span>)", escaped(change), words);
}

std::string score_tiles(const Json& report) {
  std::string html;
  for (const Json& score : report.at("scores")) {
    const auto side = [&](const Json& label, const Json& value) {
      return value.is_null()
                 ? ""
                 : fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", escaped(label), escaped(value.at("text")));
    };
    html += fmt::format(
        R"(<section class="card"><header><h3>{}</h3>{}</header><dl>{}{}</dl><p class="help">{}</p><p class="help">{}</p></section>)"
        "\n",
        escaped(score.at("label")), badge(score.at("verdict")), side(report.at("against"), score.at("base")),
        side("Tuned model", score.at("tuned")), escaped(score.at("tally")), escaped(score.at("help")));
  }
  return html.empty() ? "" : fmt::format("<div class=\"scores\">\n{}</div>\n", html);
}

// 1, 2 or 5 times a power of ten, which cuts `span` into at most five parts.
double tick_size(double span) {
  const double power = std::pow(10, std::floor(std::log10(span / 5)));
  for (const double factor : {1, 2, 5}) {
    if (span / (factor * power) <= 5) return factor * power;
  }
  return 10 * power;
}

// Places are in hundredths of the plot, which stretches with the page while its text keeps its size.
std::string chart(const Json& curves) {
  double low = INFINITY;
  double high = -low;
  double last_step = 1;
  for (const char* name : {"training", "held_out"}) {
    for (const double value : curves.at(name).at("value")) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
    for (const double step : curves.at(name).at("step")) last_step = std::max(last_step, step);
  }
  if (low > high) return "";
  const double tick = tick_size(std::max({high - low, 0.01 * std::abs(high), 1e-6}));
  low = std::floor(low / tick) * tick;
  const int ticks = std::max(static_cast<int>(std::ceil((high - low) / tick)), 1);

  std::string axes;
  for (int i = 0; i <= ticks; ++i) {
    const double value = std::round(low / tick + i) * tick + 0.0;
    axes +=
        fmt::format(R"(<line x2="100%" y1="{0:.1f}%" y2="{0:.1f}%"/><text class="y" x="-8" y="{0:.1f}%">{1}</text>)",
                    100 - 100.0 * i / ticks, short_number(value));
  }
  const int64_t stride = std::max<int64_t>(std::llround(tick_size(last_step)), 1);
  for (int64_t step = 0; step <= std::llround(last_step); step += stride) {
    axes += fmt::format(R"(<text x="{:.1f}%" y="100%" dy="20">{}</text>)", 100 * static_cast<double>(step) / last_step,
                        format_count(step));
  }
  std::string lines;
  std::string legend;
  for (const auto& [name, label] : {std::pair("training", "Training rows"), std::pair("held_out", "Held-out rows")}) {
    const Json& curve = curves.at(name);
    std::string points;
    for (size_t i = 0; i < curve.at("step").size(); ++i) {
      points += fmt::format("{:.2f},{:.2f} ", 100 * curve.at("step").at(i).get<double>() / last_step,
                            100 - 100 * (curve.at("value").at(i).get<double>() - low) / (tick * ticks));
    }
    if (points.empty()) continue;
    lines += fmt::format(R"(<polyline class="{}" points="{}"/>)", name, points);
    legend += fmt::format(R"(<span class="key {}">{}</span>)", name, label);
  }
  return fmt::format(
      R"(<figure><figcaption><span><b>{0} by step</b> <span class="help">{1}</span></span>{2}</figcaption>)"
      R"(<svg role="img" aria-label="{0} by step">{3}<svg viewBox="0 0 100 100" preserveAspectRatio="none">{4}</svg></svg></figure>)",
      escaped(curves.at("label")), escaped(curves.at("help")), legend, axes, lines);
}

std::string labelled_text(const Json& label, const Json& text) {
  if (text.get<std::string>().empty()) return "";
  return fmt::format(R"(<div><h4>{}</h4><p class="text" dir="auto">{}</p></div>)", escaped(label), escaped(text));
}

std::string answer_box(const Json& label, const Json& side, const Json& scores) {
  if (side.is_null()) return "";
  std::string figures;
  for (const Json& score : scores) {
    const std::string name = score.at("name");
    if (!side.at("scores").contains(name)) continue;
    figures += fmt::format("<span>{} <b>{}</b></span>", escaped(score.at("label")),
                           escaped(side.at("scores").at(name).at("text")));
  }
  return fmt::format(
      R"(<div class="answer"><h4>{}</h4><p class="text" dir="auto">{}{}</p><p class="help figures">{}</p></div>)",
      escaped(label), escaped(side.at("answer")), side.at("cut") == true ? R"(<i class="help"> … cut here</i>)" : "",
      figures);
}

std::string row_cards(const Json& report) {
  if (report.at("rows").empty()) return "";
  std::string html = "<h2>Row by row, the worst first</h2>\n";
  if (const Json& shared = report.at("shared_prompt"); !shared.get<std::string>().empty()) {
    html += fmt::format(R"(<details><summary>What every prompt also holds</summary><p class="text">{}</p></details>)",
                        escaped(shared));
  }
  for (const Json& row : report.at("rows")) {
    std::string given = labelled_text("Prompt", row.at("prompt"));
    for (const Json& reference : row.at("references"))
      given += labelled_text(reference.at("label"), reference.at("text"));
    html += fmt::format(
        R"(<article class="card"><header><h3>Sample {}</h3>{}</header><div class="sides">{}</div><div class="sides">{}{}</div></article>)"
        "\n",
        format_count(row.at("sample").get<int64_t>() + 1), badge(row.at("change")), given,
        answer_box(report.at("against"), row.at("base"), report.at("scores")),
        answer_box("Tuned model", row.at("tuned"), report.at("scores")));
  }
  return html;
}

}  // namespace

std::string as_html(const Json& report) {
  const Json& verdict = report.at("verdict");
  const Json& curves = report.at("curves");
  std::string notes;
  for (const Json& note : report.at("notes")) notes += fmt::format("<p class=\"note\">{}</p>\n", escaped(note));
  return fmt::format(
      R"(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{run}: is it better?</title>
<style>
{style}</style>
</head>
<body>
<main>
<header><h1>{run}: is it better?</h1><p class="help">{model}, trained for {training}.{data}</p></header>
<section class="verdict {verdict}"><h2>{title}</h2><p>{text}</p></section>
{notes}{scores}<section class="card"><h2>The curves: {reading}</h2><p>{explanation}</p>{chart}</section>
{rows}<footer class="help">Written by shardtune.</footer>
</main>
</body>
</html>
)",
      fmt::arg("run", escaped(report.at("run"))), fmt::arg("style", kReportStyle),
      fmt::arg("model", escaped(report.at("model"))), fmt::arg("training", escaped(report.at("training"))),
      fmt::arg("data", report.at("data").is_null() ? "" : " Scored on " + escaped(report.at("data").at("text")) + "."),
      fmt::arg("verdict", escaped(verdict.at("name"))), fmt::arg("title", escaped(verdict.at("title"))),
      fmt::arg("text", escaped(verdict.at("text"))), fmt::arg("notes", notes), fmt::arg("scores", score_tiles(report)),
      fmt::arg("reading", escaped(curves.at("title"))), fmt::arg("explanation", escaped(curves.at("text"))),
      fmt::arg("chart", chart(curves)), fmt::arg("rows", row_cards(report)));
}

}  // namespace shardtune::comparison

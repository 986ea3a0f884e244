// A finished report: the verdict, the scores, the curves and the rows. docs/report.md describes its fields.
import { fill, h } from "../../lib/dom.js";
import { figure, whole } from "../../lib/format.js";
import { definitions, pager } from "../../ui/blocks.js";
import { notice } from "../../ui/feedback.js";
import { lineChart } from "../../ui/line-chart.js";
import { manualLink } from "../../ui/manual-link.js";

/** @import { Tone } from "../../ui/feedback.js" */

/** @typedef {{value: number | null, text: string}} Value */
/** @typedef {{answer: string, cut: boolean, scores: Record<string, Value>}} Side */
/** @typedef {{step: number[], value: number[]}} Curve */

/**
 * @typedef {object} Report
 * @property {string | null} against
 * @property {{name: string, title: string, text: string}} verdict
 * @property {{text: string} | null} data
 * @property {string[]} notes
 * @property {{name: string, label: string, help: string, tally: string, verdict: string, base: Value | null, tuned: Value}[]} scores
 * @property {{reading: string, title: string, text: string, label: string, help: string, training: Curve, held_out: Curve}} curves
 * @property {string} shared_prompt
 * @property {{sample: number, prompt: string, references: {label: string, text: string}[], base: Side | null, tuned: Side, change: string}[]} rows
 */

const ROWS_A_PAGE = 10;
const TUNED = "Tuned model";

/** @type {Record<string, Tone>} */
const TONES = { better: "good", worse: "bad", mixed: "warning" };
/** @type {Record<string, string>} */
const CHANGES = { better: "Better", worse: "Worse", unclear: "No clear change", same: "Same" };

/** @param {string} change */
const changeBadge = (change) => CHANGES[change] && h("span", `badge plain ${TONES[change] ?? "even"}`, CHANGES[change]);

/**
 * @param {Report["scores"][number]} score
 * @param {string | null} against
 */
function scoreTile({ name, label, help, tally, verdict, base, tuned }, against) {
  /** @type {[string | null, string][]} */
  const sides = base ? [[against, base.text]] : [];
  return h(
    "section",
    { class: "card score", "aria-label": `Score: ${label}`, "data-score": name, "data-verdict": verdict },
    h("header", "", h("h2", "", label), changeBadge(verdict)),
    definitions("stats", [...sides, [TUNED, tuned.text]]),
    h("p", "help", tally && `${tally}. `, help),
  );
}

/** @param {Report["curves"]} curves */
function curvesView({ reading, title, text, label, help, training, held_out: heldOut }) {
  const chart = lineChart({ title: label, hint: help, write: figure });
  const all = [
    { name: "Training rows", colour: 0, steps: training.step, values: training.value, isNoisy: true },
    { name: "Held-out rows", colour: 1, steps: heldOut.step, values: heldOut.value },
  ];
  const smoothing = training.step.length < 50 ? 0 : 0.6;
  chart.update({ all, lastStep: 0, smoothing, absence: "The run has logged no steps", hasLegend: true });
  const words = h(
    "section",
    { class: "card", "aria-label": "What the curves say", "data-reading": reading },
    h("h2", "", `The curves: ${title}`),
    h("p", "", text),
  );
  return { chart: chart.element, words };
}

/**
 * @param {string} label
 * @param {string} text
 */
const labelled = (label, text) =>
  text && h("div", "", h("h4", "help", label), h("p", { class: "text", dir: "auto" }, text));

/**
 * @param {string} label
 * @param {Side} side
 * @param {Report["scores"]} scores
 */
function answerView(label, { answer, cut, scores: own }, scores) {
  const figures = scores.map(
    ({ name, label }) => own[name] && h("span", "", `${label} `, h("strong", "", own[name].text)),
  );
  return h(
    "div",
    { class: "side", role: "group", "aria-label": label },
    h("h4", "help", label),
    h("p", { class: "text", dir: "auto" }, answer, cut && h("i", "help", " … cut here")),
    h("p", "help figures", figures),
  );
}

/** @param {Report} report */
function rowsView({ rows, scores, against, shared_prompt: shared }) {
  const list = h("div", "stack");
  const pages = pager("rows", ROWS_A_PAGE, show);
  /** @param {number} offset */
  function show(offset) {
    const articles = rows.slice(offset, offset + ROWS_A_PAGE).map((row) => {
      const title = `Sample ${whole(row.sample + 1)}`;
      const references = row.references.map(({ label, text }) => labelled(label, text));
      const base = row.base && answerView(against ?? "", row.base, scores);
      return h(
        "article",
        { class: "card", "aria-label": title },
        h("header", "", h("h3", "", title), changeBadge(row.change)),
        h("div", "sides", labelled("Prompt", row.prompt), references),
        h("div", "sides", base, answerView(TUNED, row.tuned, scores)),
      );
    });
    fill(list, articles);
    pages.update(offset, rows.length);
  }
  show(0);
  return h(
    "section",
    { class: "stack", "aria-label": "Rows" },
    h("header", "row spread", h("h2", "", "Row by row, the worst first"), pages.element),
    shared && h("details", "", h("summary", "help", "What every prompt also holds"), h("p", "text", shared)),
    list,
  );
}

/**
 * @param {Report} report
 * @param {HTMLElement} otherFile The card that evaluates the run on another file.
 */
export function reportView(report, otherFile) {
  const { verdict, data, notes, scores, against, rows } = report;
  const curves = curvesView(report.curves);
  const summary = notice(
    TONES[verdict.name] ?? "info",
    h("h2", "", verdict.title),
    h("p", "", verdict.text),
    data && h("p", "help", `Scored on ${data.text}. `, manualLink("report", "the-verdict", "How this is judged")),
  );
  return h(
    "div",
    "stack",
    h("section", { class: "verdict", "aria-label": "Verdict", "data-verdict": verdict.name }, summary),
    notes.map((text) => notice("warning", text)),
    scores.length > 0 && h("div", "scores", ...scores.map((score) => scoreTile(score, against))),
    h("div", "sides", curves.chart, h("div", "stack", curves.words, otherFile)),
    rows.length > 0 && rowsView(report),
  );
}

import { arrange, fill, h, ifChanged } from "../../lib/dom.js";
import { figure, heading, whole } from "../../lib/format.js";
import { href } from "../../lib/router.js";
import { liveTable } from "../../ui/blocks.js";
import { button } from "../../ui/controls.js";
import { emptyState } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { copyRun } from "../../ui/run-actions.js";
import { stepBrowser } from "./step-browser.js";

/** @import { Predictions, Settings } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

const ROWS_A_PAGE = 20;
const FIRST_COLUMNS = ["prompt", "expected", "answer"];

const titleOf = (/** @type {string} */ column) => (column === "answer" ? "The model’s answer" : heading(column));

/**
 * @param {unknown} value
 * @returns {string}
 */
export function textOf(value) {
  if (typeof value === "number" && !Number.isInteger(value)) return figure(value);
  if (Array.isArray(value)) return value.map(textOf).join(", ");
  if (typeof value !== "object" || value === null) return String(value ?? "");
  return Object.entries(value)
    .map(([name, part]) => `${name}: ${textOf(part)}`)
    .join("\n");
}

/** @param {Predictions["rows"]} rows */
function layOut(rows) {
  const present = new Set(rows.flatMap(Object.keys));
  const columns = [...new Set([...FIRST_COLUMNS, ...present])].filter((name) => present.has(name) && name !== "sample");
  const cells = rows.map((row) => [
    h("span", "muted", whole(Number(row.sample) + 1)),
    ...columns.map((name) => {
      const isExact = name === "answer" && row.answer === row.expected;
      const mark =
        isExact && h("span", { role: "img", "aria-label": "As expected:", title: "As expected" }, icon("check"));
      return h(
        "div",
        { class: "prediction", "data-column": name, "data-title": titleOf(name) },
        mark,
        textOf(row[name]),
      );
    }),
  ]);
  return { headings: ["Sample", ...columns.map(titleOf)], cells };
}

/**
 * @param {string} id
 * @param {Settings} settings
 */
function explanation(id, settings) {
  const has = (/** @type {string} */ key) => (settings[key] ?? "none") !== "none";
  const isRewarded = settings["objective.name"] === "grpo";
  if (has("eval.metrics") || isRewarded)
    return emptyState("No predictions yet", "They are written at each validation, if the run holds out samples.");
  const changes = { "eval.metrics": "exact_match", ...(!has("data.validation") && { "data.validation": "0.1" }) };
  const text = [
    "Its final answers are in the ",
    h("a", { href: href(`runs/${id}/report`) }, "report"),
    ". A run can also answer the held-out rows as it trains, to show how it changes. That takes longer.",
  ];
  const again = button("Copy the run with predictions", () => copyRun(id, changes));
  return emptyState("This run writes no predictions", text, again);
}

/** @type {TabMaker} */
export function predictionsTab(context) {
  const describe = (/** @type {number} */ at) => (at === 0 ? "Before training" : `After step ${whole(at)}`);
  const browser = stepBrowser(context, { what: "predictions", items: "predictions", size: ROWS_A_PAGE, describe });
  const table = liveTable("Predictions");
  const [element, rows, none] = [h("div"), h("div", "predictions", table.element), h("div")];
  const content = h("div", "card", browser.element, rows);

  const showRows = ifChanged((/** @type {Predictions["rows"]} */ all) => {
    const { headings, cells } = layOut(all);
    table.update(headings, cells);
  });
  const explain = ifChanged((/** @type {Settings} */ settings) => fill(none, explanation(context.id, settings)));

  return {
    element,
    async update(run) {
      /** @type {Predictions} */
      const answer = await browser.load();
      explain(run.resolved ?? run.settings);
      showRows(answer.rows);
      arrange(element, [answer.steps.length > 0 ? content : none]);
    },
  };
}
